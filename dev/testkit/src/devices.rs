use std::process::Command;

use crate::wrap;

/// Builds a small `/dev` beside the real one, and then mounts it over that.
const SCRIPT: &str = r#"set -e
mount -t tmpfs none /dev/shm && cd /dev/shm && mkdir shm && ln -s /proc/self/fd fd
for file in null zero full random urandom; do touch $file && mount --bind /dev/$file $file; done
for number in $(seq 0 $(($0 - 1))); do touch davinci$number; done
mount --rbind /dev/shm /dev && cd "$OLDPWD" && exec "$@""#;

/// `command`'s program, arguments and variables, in a private mount namespace whose `/dev` has
/// `count` files named like NPUs. Ray and the datasystem's device plugin look for those.
pub fn with_npu_files(command: &Command, count: u32) -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "sh", "-c", SCRIPT, &count.to_string()]);
    wrap(unshare, command)
}
