#!/usr/bin/env python
"""The `gradwire` command of a wheel. It becomes the program, which lies inside the package.

There the program finds the wheel's libraries wherever pip has put the commands, as with --user.
"""

import importlib.util
import os
import signal
import sys


def main() -> None:
    package = importlib.util.find_spec("gradwire")  # Importing it would load PyTorch.
    if package is None or package.origin is None:
        sys.exit(f"gradwire: the package is not on the path of {sys.executable}")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(package.origin), "bin", "gradwire"), sys.argv)


if __name__ == "__main__":
    main()
