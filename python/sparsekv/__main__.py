"""The sparsekv command, which is a program of its own inside the package."""

import os
import signal
import sys
from pathlib import Path

COMMAND = Path(__file__).parent / "_bin" / "sparsekv"


def main() -> None:
    """Replaces this process with the command."""
    # Python ignores these, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(COMMAND, ["sparsekv", *sys.argv[1:]])


if __name__ == "__main__":
    main()
