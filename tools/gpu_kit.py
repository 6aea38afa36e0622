"""Packs what the GPU checks and benchmarks need, for a host that has only PyTorch and no network.

The kit has the checkout's layout, so `python -m bench.gpu` runs in either.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.processes import ROOT, output_of

NAME = "gradwire-gpu"
BUILD = ROOT / "build/kit"
SOURCES = ("bench", "examples", "pyproject.toml", "python/gradwire", "tests/python", "tools")
PROGRAMS = (
    "gradwire",
    "bench/gpu_speed",
    "tests/compression_test",
    "tests/protocol_test",
    "tests/torch_test",
)
# These must be the host's own, which its PyTorch uses too.
OF_THE_HOST = re.compile(r"lib(c|m|dl|rt|resolv|pthread|gcc_s|stdc\+\+|gomp)\.so")


def build(python: str) -> None:
    settings = [f"-DPython_EXECUTABLE={python}", f"-DGRADWIRE_MODULE_DIR={BUILD / 'module'}"]
    targets = ["_core", *(Path(each).name for each in PROGRAMS)]
    for arguments in (
        ["--preset", "release", "-B", BUILD, "--log-level=WARNING", *settings],
        ["--build", BUILD, "--parallel", os.cpu_count(), "--target", *targets],
    ):
        environment = os.environ | {"CCACHE_BASEDIR": str(ROOT)}
        subprocess.run(["cmake", *map(str, arguments)], cwd=ROOT, env=environment, check=True)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def add_binary(source: Path, target: Path, libraries: Path) -> None:
    """With the system's libraries that it loads, which it then finds beside itself."""
    copy(source, target)
    for path in map(Path, re.findall(r"=> ((?:/usr)?/lib/\S+)", output_of("ldd", source))):
        if not OF_THE_HOST.match(path.name):
            copy(path, libraries / path.name)
    # Unlike a run path, the older kind also holds for the libraries' own needs.
    way = f"$ORIGIN/{os.path.relpath(libraries, target.parent)}"
    output_of("strip", target)
    output_of(
        Path(sys.executable).with_name("patchelf"), "--force-rpath", "--set-rpath", way, target
    )


def lay_out(kit: Path) -> None:
    listed = output_of("git", "ls-files", "-z", "-co", "--exclude-standard", *SOURCES, cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        copy(ROOT / name, kit / name.removeprefix("python/"))
    copy(BUILD / "module/_plain_options.py", kit / "gradwire/_plain_options.py")
    for module in BUILD.glob("module/_core*.so"):
        add_binary(module, kit / "gradwire" / module.name, kit / "lib")
    for name in PROGRAMS:
        add_binary(BUILD / name, kit / "build/release" / name, kit / "lib")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev gpu-kit", description=__doc__)
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="one with nanobind, and the versions of Python and torch that the host has",
    )
    build(parser.parse_args().python)
    with tempfile.TemporaryDirectory() as scratch:
        lay_out(Path(scratch, NAME))
        archive = shutil.make_archive(str(ROOT / "dist" / NAME), "gztar", scratch, NAME)
    print(f"Unpack {archive} on the GPU's host, and in {NAME} run: python -m bench.gpu")


if __name__ == "__main__":
    main()
