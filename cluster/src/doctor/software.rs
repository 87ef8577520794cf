//! The compiler and the installed SDKs.

use sdk_loader::{Bridge, Sdk};

use super::{Context, Outcome, failed, ok, skipped, warning};

const BRIDGES: [(Sdk, Bridge); 2] =
    [(ray_sys::SDK, ray_sys::BRIDGE), (yr_datasystem_sys::SDK, yr_datasystem_sys::BRIDGE)];

const PLAIN_RAY: Sdk = Sdk { distributions: &["ray"], marker: "__init__.py", ..ray_sys::SDK };

pub(super) fn compiler(context: Context) -> Result<Outcome, Outcome> {
    let is_built = |(sdk, bridge): &(Sdk, Bridge)| match sdk.find() {
        Ok(installed) => bridge.is_compiled(&installed),
        Err(_) => sdk.has_carried_bridge(),
    };
    let needed = if context.is_for_python { &BRIDGES[1..] } else { &BRIDGES };
    match sdk_loader::compiler_version() {
        Err(_) if needed.iter().all(is_built) => Ok(ok("none, but every bridge is built")),
        version => Ok(ok(version?)),
    }
}

pub(super) fn ray(context: Context) -> Result<Outcome, Outcome> {
    if context.is_for_python {
        return Ok(pythons_ray());
    }
    let cpp = ray_sys::SDK.find()?;
    if let Some((cause, fix)) = cpp.notice.as_ref().and_then(|notice| notice.rsplit_once(". ")) {
        return Ok(warning(cause, fix));
    }
    let (version, root) = (&cpp.version, cpp.root.display());
    match PLAIN_RAY.at(&cpp.root).map(|ray| ray.version) {
        Some(ray) if ray == *version => Ok(ok(format!("ray and ray-cpp {version} in {root}"))),
        ray => Err(failed(
            format!(
                "{root} has ray-cpp {version}, but its ray is {}",
                ray.as_deref().unwrap_or("missing")
            ),
            format!("Install one version of both: `pip install ray=={version} ray-cpp=={version}`"),
        )),
    }
}

fn pythons_ray() -> Outcome {
    let mut folders = sdk_loader::active_search_path().iter();
    match folders.find_map(|folder| PLAIN_RAY.at(&folder.join(PLAIN_RAY.package))) {
        Some(ray) => ok(format!("ray {} in {}", ray.version, ray.root.display())),
        None => skipped(
            "this Python has no Ray, which `put`, `Weights` and communicators can do without",
        ),
    }
}

pub(super) fn datasystem(_: Context) -> Result<Outcome, Outcome> {
    let installed = yr_datasystem_sys::SDK.find()?;
    let root = installed.root.display();
    if !installed.root.join("datasystem_worker").exists() {
        let fix = "Install the datasystem's wheel again";
        return Err(failed(format!("{root} has no datasystem_worker"), fix));
    }
    Ok(ok(format!("version {} in {root}", installed.version)))
}
