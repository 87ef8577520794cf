use std::path::Path;
use std::process::Command;

use crate::wrap;

const SCRIPT: &str = r#"set -e
mount -t tmpfs none "$0" && cp "$1" "$0/a \$program=1" && shift && exec "$0/a \$program=1" "$@""#;

/// `command`, run from a copy of its program in a mount over `folder` that no other process sees.
pub fn from_hidden_mount(command: &Command, folder: &Path) -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "sh", "-c", SCRIPT]).arg(folder);
    wrap(unshare, command)
}
