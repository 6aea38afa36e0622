"""The licence notices of other people's code in a wheel that auditwheel has repaired."""

import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

# Debian packages whose headers put code into our binaries. auditwheel sees only shared libraries.
COMPILED_IN = ("cppzmq-dev", "libcli11-dev", "libflatbuffers-dev", "nlohmann-json3-dev")

COMMON_LICENSES = Path("/usr/share/common-licenses")

CUDA_RUNTIME = (
    "NVIDIA's CUDA runtime, linked statically and distributed under the CUDA Toolkit's End User "
    "License Agreement: https://docs.nvidia.com/cuda/eula/"
)

PREFACE = """\
This wheel contains code from the packages below, each under the licence in its folder here.
The full texts that those refer to are in common-licenses/.

The shared libraries are in gradwire.libs/, where they can be replaced. They are Debian's builds,
changed only in their names and search paths. `apt-get source NAME=VERSION` fetches their sources.

"""


def package_of(library: Path) -> str:
    """auditwheel's own bill of materials will not do: it misses what dpkg files under /lib."""
    original = re.sub(r"-[0-9a-f]{8}\.", ".", library.name)  # auditwheel has added a hash.
    query = ["dpkg-query", "--search", f"*/{original}"]
    owners = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    packages = {owner.partition(":")[0] for owner in owners}
    if len(packages) != 1:
        raise LookupError(
            f"the licence of {original} is unknown, since it should be in one Debian package but "
            f"is in {sorted(packages)}. Build the wheel against Debian's libraries"
        )
    return packages.pop()


def add_debian_notice(package: str, folder: Path) -> str:
    text = Path("/usr/share/doc", package, "copyright").read_text()
    write(folder / package / "copyright", text)
    for name in set(re.findall(rf"{COMMON_LICENSES}/([\w.+-]*\w)", text)):
        shutil.copy(COMMON_LICENSES / name, folder / "common-licenses")
    query = ["dpkg-query", "--show", "--showformat=${source:Package}=${source:Version}\n", package]
    return f"{package}, from {subprocess.check_output(query, text=True).split()[0]}"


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


def add_notices(unpacked_wheel: Path) -> None:
    (dist_info,) = unpacked_wheel.glob("*.dist-info")
    folder = dist_info / "licenses/third-party"
    (folder / "common-licenses").mkdir(parents=True)
    libraries = (unpacked_wheel / "gradwire.libs").iterdir()
    packages = sorted({*map(package_of, libraries), *COMPILED_IN})
    index = [add_debian_notice(package, folder) for package in packages]
    index += add_nanobind_notices(folder)
    (module,) = (unpacked_wheel / "gradwire").glob("_core*.so")
    if b".nv_fatbin" in module.read_bytes():
        index.append(CUDA_RUNTIME)
    (folder / "README").write_text(PREFACE + "\n".join(index) + "\n")
