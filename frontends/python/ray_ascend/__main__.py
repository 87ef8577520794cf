"""The `ray-ascend` command."""

import signal
import sys

from . import _core


def main() -> int:
    # The command handles Ctrl-C as the Rust program does.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.run_command(sys.executable, sys.argv)


if __name__ == "__main__":
    sys.exit(main())
