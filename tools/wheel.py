"""Builds the self-contained wheel: the module, the program, their libraries and the notices."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.notices import add_notices
from tools.processes import ROOT, output_of

PLATFORM = "manylinux_2_28_x86_64"
MULTIARCH = "x86_64-linux-gnu"
TOOLCHAIN = ROOT / "build/manylinux"  # ./dev wheel installs it.
COMPILER = TOOLCHAIN / "bin/x86_64-conda-linux-gnu-g++"
PATCHELF = Path(sys.executable).with_name("patchelf")

# These two are used as headers alone, for which their packages have no description.
HTTPLIB = "Name: cpp-httplib\nDescription: Headers\nVersion: 0\n"
SPDLOG = """if(NOT TARGET spdlog::spdlog)
  add_library(spdlog::spdlog INTERFACE IMPORTED)
  target_compile_definitions(spdlog::spdlog INTERFACE SPDLOG_FMT_EXTERNAL FMT_HEADER_ONLY)
endif()
"""


def run(module: str, *arguments: object, python: str = sys.executable, **variables: str) -> None:
    pins = str(ROOT / "requirements-dev.txt")
    env = {
        # auditwheel looks for patchelf on PATH.
        "PATH": f"{PATCHELF.parent}{os.pathsep}{os.environ['PATH']}",
        # The build must take the nanobind whose notice goes in. Newer pips read the second name.
        "PIP_CONSTRAINT": pins,
        "PIP_BUILD_CONSTRAINT": pins,
        **variables,
    }
    subprocess.run([python, "-m", module, *map(str, arguments)], env=os.environ | env, check=True)


def only_entry(folder: Path) -> Path:
    (entry,) = folder.iterdir()
    return entry


def lay_out_extras(folder: Path) -> None:
    """What the toolchain lacks. Highway is Debian's, since conda-forge's needs GCC 12's libgcc."""
    (folder / "include" / MULTIARCH).mkdir(parents=True)
    # Debian keeps one of Python's headers among glibc's, which this compiler must not see.
    for headers in Path("/usr/include", MULTIARCH).glob("python3*"):
        (folder / "include" / MULTIARCH / headers.name).symlink_to(headers)
    (folder / "include/hwy").symlink_to("/usr/include/hwy")
    libraries = Path(output_of("pkg-config", "--variable=libdir", "libhwy").strip())
    for library in libraries.glob("libhwy.so*"):
        shutil.copy(library, folder)
    flags = f"Libs: -L{folder} -lhwy\nCflags: -I{folder}/include -DHWY_SHARED_DEFINE\n"
    (folder / "libhwy.pc").write_text(f"Name: libhwy\nDescription: Debian's\nVersion: 0\n{flags}")
    (folder / "cpp-httplib.pc").write_text(HTTPLIB)
    (folder / "spdlogConfig.cmake").write_text(SPDLOG)


def compile_wheel(python: str, extras: Path, output: Path) -> None:
    definitions = {
        "CMAKE_CXX_COMPILER": COMPILER,
        "CMAKE_CUDA_HOST_COMPILER": COMPILER,
        "CMAKE_CXX_FLAGS": f"-isystem {TOOLCHAIN}/include",
        "CMAKE_PREFIX_PATH": TOOLCHAIN,
        "CMAKE_INSTALL_RPATH": f"{extras};{TOOLCHAIN}/lib",
        # The module shares its process with the system's libstdc++, which may be older than ours.
        "CMAKE_MODULE_LINKER_FLAGS": "-static-libstdc++",
        "spdlog_DIR": extras,
    }
    settings = [
        f"--config-settings=cmake.define.{name}={value}" for name, value in definitions.items()
    ]
    options = ["--no-deps", "--wheel-dir", output, *settings]
    paths = {"PKG_CONFIG_LIBDIR": str(extras), "CPLUS_INCLUDE_PATH": str(extras / "include")}
    run("pip", "wheel", *options, ROOT, python=python, **paths)


def bundle_program(program: Path, extras: Path, package: Path) -> None:
    """With all that it loads but glibc. auditwheel would leave out the libstdc++ that it needs."""
    (package / "lib").mkdir()
    for name, path in re.findall(r"(\S+) => (/.*) \(", output_of("ldd", program)):
        if Path(path).is_relative_to(TOOLCHAIN) or Path(path).is_relative_to(extras):
            output_of("strip", "--strip-unneeded", "-o", package / "lib" / name, path)
    # Unlike a run path, the older kind also holds for the libraries' own needs.
    output_of(PATCHELF, "--force-rpath", "--set-rpath", "$ORIGIN/../lib", program)
    (package / "bin").mkdir(exist_ok=True)
    shutil.move(program, package / "bin")


def unpack(wheels: Path, folder: Path) -> Path:
    run("wheel", "unpack", "--dest", folder, only_entry(wheels))
    return only_entry(folder)


def pack(unpacked: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    run("wheel", "pack", "--dest-dir", folder, unpacked)


def build(python: str, scratch: Path, output: Path) -> None:
    extras, program = scratch / "extras", scratch / "gradwire"
    lay_out_extras(extras)
    compile_wheel(python, extras, scratch / "compiled")
    module = unpack(scratch / "compiled", scratch / "module")
    shutil.move(module / "gradwire/bin/gradwire", program)
    pack(module, scratch / "plain")
    options = ["--plat", PLATFORM, "--only-plat", "--wheel-dir", scratch / "repaired"]
    run("auditwheel", "repair", *options, only_entry(scratch / "plain"))
    whole = unpack(scratch / "repaired", scratch / "whole")
    bundle_program(program, extras, whole / "gradwire")
    add_notices(whole, TOOLCHAIN)
    pack(whole, output)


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
