"""Runs the `sparsekv` command, a native program that ships inside the package."""

import os
import signal
import sys
from pathlib import Path

COMMAND = Path(__file__).parent / "_bin" / "sparsekv"


def main() -> None:
    """Replaces this process with the command."""
    # Python ignores these signals, and the command would inherit that setting.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(COMMAND, ["sparsekv", *sys.argv[1:]])


if __name__ == "__main__":
    main()
