"""Builds the self-contained wheel: the module, the program, their libraries and the notices."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.notices import add_notices
from tools.processes import ROOT


def run(module: str, *arguments: object, env: dict[str, str] | None = None) -> None:
    # auditwheel looks for patchelf on PATH, and pip has put it beside this interpreter.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env={**os.environ, "PATH": path, **(env or {})},
        check=True,
    )


def only_entry(folder: Path) -> Path:
    (entry,) = folder.iterdir()
    return entry


def build(python: str, scratch: Path, output: Path) -> None:
    plain, repaired, unpacked = scratch / "plain", scratch / "repaired", scratch / "unpacked"
    # The build takes the pinned nanobind, which is the one whose notice goes into the wheel.
    pinned = {"PIP_CONSTRAINT": str(ROOT / "requirements-dev.txt")}
    run("pip", "--python", python, "wheel", "--no-deps", "--wheel-dir", plain, ROOT, env=pinned)
    run("auditwheel", "repair", "--wheel-dir", repaired, only_entry(plain))
    run("wheel", "unpack", "--dest", unpacked, only_entry(repaired))
    add_notices(only_entry(unpacked))
    output.mkdir(parents=True, exist_ok=True)
    run("wheel", "pack", "--dest-dir", output, only_entry(unpacked))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the interpreter to build for")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="the wheel's folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        build(args.python, Path(scratch), args.output)


if __name__ == "__main__":
    main()
