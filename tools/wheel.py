"""Builds the self-contained wheel: the module, the program, their libraries and the notices."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.notices import add_notices
from tools.processes import ROOT


def run(module: str, *arguments: object, python: str = sys.executable) -> None:
    pins = str(ROOT / "requirements-dev.txt")
    env = {
        # auditwheel looks for patchelf on PATH, and pip has put it beside this interpreter.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        # The build must take the nanobind whose notice goes in. Newer pips read the second name.
        "PIP_CONSTRAINT": pins,
        "PIP_BUILD_CONSTRAINT": pins,
    }
    subprocess.run([python, "-m", module, *map(str, arguments)], env=os.environ | env, check=True)


def only_entry(folder: Path) -> Path:
    (entry,) = folder.iterdir()
    return entry


def build(python: str, scratch: Path, output: Path) -> None:
    plain, repaired, unpacked = scratch / "plain", scratch / "repaired", scratch / "unpacked"
    run("pip", "wheel", "--no-deps", "--wheel-dir", plain, ROOT, python=python)
    run("auditwheel", "repair", "--wheel-dir", repaired, only_entry(plain))
    run("wheel", "unpack", "--dest", unpacked, only_entry(repaired))
    add_notices(only_entry(unpacked))
    output.mkdir(parents=True, exist_ok=True)
    run("wheel", "pack", "--dest-dir", output, only_entry(unpacked))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument(
        "--python", default=sys.executable, help="the one to build for; it needs pip"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="the wheel's folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build(args.python, Path(scratch), args.output)


if __name__ == "__main__":
    main()
