"""The licence notices of other people's code in a wheel whose libraries are in place."""

import json
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

# conda-forge's packages whose headers put code into our binaries.
COMPILED_IN = ("cli11", "cpp-httplib", "cppzmq", "flatbuffers", "fmt", "nlohmann_json", "spdlog")
# The libraries that come from Debian, with their packages.
FROM_DEBIAN = {"libhwy.so.1": "libhwy1"}

COMMON_LICENSES = Path("/usr/share/common-licenses")

CUDA_RUNTIME = (
    "NVIDIA's CUDA runtime, linked statically and distributed under the CUDA Toolkit's End User "
    "License Agreement: https://docs.nvidia.com/cuda/eula/"
)

PREFACE = """\
This wheel contains code from the packages below, each under the licence in its folder here.
The full texts that those refer to are in common-licenses/.

The shared libraries are in gradwire.libs/ and gradwire/lib/, where they can be replaced. They are
changed only in their names, search paths and symbol tables. The recipe in each of conda-forge's
packages names its sources, and `apt-get source NAME=VERSION` fetches Debian's.

"""

Record = dict[str, Any]  # What conda knows of an installed package.


def package_of(library: str, records: dict[str, Record]) -> str:
    for name, record in records.items():
        if f"lib/{library}" in record["files"]:
            return name
    raise LookupError(f"the licence of {library} is unknown, since the toolchain did not bring it")


def add_conda_notice(record: Record, toolchain: Path, folder: Path) -> str:
    target = folder / record["name"]
    # Most packages keep their licence beside their recipe, and GCC's install theirs.
    if installed := [name for name in record["files"] if name.startswith("share/licenses/")]:
        target.mkdir()
        for name in installed:
            shutil.copy(toolchain / name, target)
    else:
        shutil.copytree(Path(record["extracted_package_dir"], "info/licenses"), target)
    if "GPL-3.0" in record["license"]:  # GCC's exception and the LGPL only amend it.
        shutil.copy(COMMON_LICENSES / "GPL-3", folder / "common-licenses")
    return "{name} {version} ({license}), conda-forge's build {build}".format_map(record)


def add_debian_notice(package: str, folder: Path) -> str:
    text = Path("/usr/share/doc", package, "copyright").read_text()
    write(folder / package / "copyright", text)
    for name in set(re.findall(rf"{COMMON_LICENSES}/([\w.+-]*\w)", text)):
        shutil.copy(COMMON_LICENSES / name, folder / "common-licenses")
    query = ["dpkg-query", "--show", "--showformat=${source:Package}=${source:Version}\n", package]
    return f"{package}, from Debian's {subprocess.check_output(query, text=True).split()[0]}"


def add_nanobind_notices(folder: Path) -> list[str]:
    nanobind = metadata.distribution("nanobind")
    files = {file.name: file for file in nanobind.files or ()}
    write(folder / "nanobind/copyright", files["LICENSE"].read_text())
    # It comes inside nanobind, with its licence as the first comment of each header.
    write(folder / "robin-map/copyright", first_comment(files["robin_map.h"].read_text()))
    return [f"nanobind {nanobind.version}", "robin-map, as in that nanobind"]


def first_comment(source: str) -> str:
    comment, end, _ = source.partition("*/")
    return f"{comment}{end}\n"


def write(file: Path, text: str) -> None:
    file.parent.mkdir()
    file.write_text(text)


def add_notices(unpacked_wheel: Path, toolchain: Path) -> None:
    (dist_info,) = unpacked_wheel.glob("*.dist-info")
    folder = dist_info / "licenses/third-party"
    (folder / "common-licenses").mkdir(parents=True)
    installed = (json.loads(file.read_text()) for file in toolchain.glob("conda-meta/*.json"))
    records = {record["name"]: record for record in installed}
    # The program links all that the module does, and its copies have kept their names.
    libraries = {file.name for file in (unpacked_wheel / "gradwire/lib").iterdir()}
    packages = {package_of(library, records) for library in libraries - FROM_DEBIAN.keys()}
    chosen = sorted({*packages, *COMPILED_IN})
    index = [add_conda_notice(records[name], toolchain, folder) for name in chosen]
    index += [add_debian_notice(package, folder) for package in FROM_DEBIAN.values()]
    index += add_nanobind_notices(folder)
    (module,) = (unpacked_wheel / "gradwire").glob("_core*.so")
    if b".nv_fatbin" in module.read_bytes():
        index.append(CUDA_RUNTIME)
    (folder / "README").write_text(PREFACE + "\n".join(index) + "\n")
