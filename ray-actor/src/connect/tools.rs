//! Ray's own two ways in: its C++ library and its Python package.

use std::env;
use std::process::Command;

use sdk_loader::Installed;

use crate::connection::Addresses;
use crate::error::Result;
use crate::native::Native;

/// Registers this process as a driver.
///
/// # Safety
/// This process must not be connected.
pub(super) unsafe fn connect(
    sdk: &Installed,
    Addresses { head, node }: &Addresses,
    namespace: Option<&str>,
) -> Result<Native> {
    if env::var_os("RAY_BACKEND_LOG_LEVEL").is_none() {
        sdk_loader::set_variable("RAY_BACKEND_LOG_LEVEL", "error");
    }
    // Ray keeps a flag's value from one connection to the next, so each is always given.
    let flags = [
        format!("--ray_address={head}"),
        format!("--ray_node_ip_address={node}"),
        format!("--ray_code_search_path={}", sdk.root.join(ray_sys::SDK.marker).display()),
        format!("--ray_job_namespace={}", namespace.map_or_else(random_name, str::to_owned)),
    ];
    // SAFETY: the caller's promise.
    unsafe { Native::connect(ray_sys::functions(sdk, None)?, &flags, false) }
}

/// The Python of the environment that holds Ray, or else the one on `PATH`.
pub(super) fn python(sdk: &Installed) -> Command {
    // The root is `<environment>/lib/python3.x/site-packages/ray`.
    let own = sdk.root.ancestors().nth(4).map(|environment| environment.join("bin/python3"));
    own.filter(|python| python.exists()).map(Command::new).unwrap_or_else(|| {
        let inherited = env::var_os("PYTHONPATH").unwrap_or_default();
        let site_packages = sdk.root.parent().map(Into::into);
        let folders = site_packages.into_iter().chain(env::split_paths(&inherited));
        let mut python = Command::new("python3");
        let folders = folders.filter(|folder| !folder.as_os_str().is_empty());
        python.env("PYTHONPATH", env::join_paths(folders).unwrap_or_default());
        python
    })
}

/// A cause and a fix, from what either of them printed when it could not connect.
pub(super) fn explain(output: &str) -> String {
    let lowercase = output.to_lowercase();
    if lowercase.contains("token") || lowercase.contains("unauthenticated") {
        return "the cluster's token is missing or wrong. Set RAY_AUTH_MODE=token, and \
                RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head"
            .to_owned();
    }
    let fatal = output.lines().find(|line| line.contains("Check failed"));
    let said = fatal.or(output.lines().last()).unwrap_or("it did not answer in time").trim();
    format!(
        "{said}\nA driver must run on a node of the cluster. Use `ray job submit`, or make this \
         machine a node with `ray start --address=...`"
    )
}

pub(super) fn random_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
