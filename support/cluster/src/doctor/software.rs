//! The compiler and the installed SDKs.

use sdk_loader::{Bridge, Sdk};

use super::{Context, Outcome, failed, ok, warning};

const BRIDGES: [(Sdk, Bridge); 2] =
    [(ray_sys::SDK, ray_sys::BRIDGE), (yr_datasystem_sys::SDK, yr_datasystem_sys::BRIDGE)];

pub(super) fn compiler(_: Context) -> Result<Outcome, Outcome> {
    let is_built = |(sdk, bridge): &(Sdk, Bridge)| {
        sdk.find().and_then(|installed| bridge.path(&installed)).is_ok_and(|path| path.exists())
    };
    match sdk_loader::compiler_version() {
        Err(_) if BRIDGES.iter().all(is_built) => Ok(ok("none, but every bridge is built")),
        version => Ok(ok(version?)),
    }
}

pub(super) fn ray(_: Context) -> Result<Outcome, Outcome> {
    let cpp = ray_sys::SDK.find()?;
    if let Some((cause, fix)) = cpp.notice.as_ref().and_then(|notice| notice.rsplit_once(". ")) {
        return Ok(warning(cause, fix));
    }
    let python_part = Sdk { distributions: &["ray"], marker: "__init__.py", ..ray_sys::SDK };
    let (version, root) = (&cpp.version, cpp.root.display());
    match python_part.at(&cpp.root).map(|ray| ray.version) {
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

pub(super) fn datasystem(_: Context) -> Result<Outcome, Outcome> {
    let installed = yr_datasystem_sys::SDK.find()?;
    let root = installed.root.display();
    if !installed.root.join("datasystem_worker").exists() {
        let fix = "Install the datasystem's wheel again";
        return Err(failed(format!("{root} has no datasystem_worker"), fix));
    }
    Ok(ok(format!("version {} in {root}", installed.version)))
}
