"""Builds the container images with Podman."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.processes import ROOT, output_of

DOCKERFILES = {"gradwire": "Dockerfile", "gradwire-trainer": "examples/Dockerfile"}
BASE_RELEASE = "bookworm"
LOCAL_BASE = f"localhost/gradwire-base:{BASE_RELEASE}"
BASE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# As in Debian's own image, apt keeps neither packages nor its caches.
BASE_APT_CONFIG = """APT::Keep-Downloaded-Packages "false";
Dir::Cache { pkgcache ""; srcpkgcache ""; };
"""


def debian_mirror() -> str:
    """The one that this machine's apt uses."""
    query = ["--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirrors = output_of("apt-get", "indextargets", *query).split()
    if not mirrors:
        raise LookupError("apt knows no mirror of Debian. On Debian, run apt-get update")
    return mirrors[0]


def bootstrap(name: str = LOCAL_BASE, release: str = BASE_RELEASE) -> str:
    """Makes a minimal Debian image with no registry, and returns its name."""
    with tempfile.TemporaryDirectory() as scratch:
        archive, config = Path(scratch, "root.tar"), Path(scratch, "apt.conf")
        config.write_text(BASE_APT_CONFIG)
        hook = f"--customize-hook=upload {config} /etc/apt/apt.conf.d/base-image"
        options = ["--quiet", "--variant=minbase", hook]
        output_of("mmdebstrap", *options, release, archive, debian_mirror())
        output_of("podman", "import", "--quiet", f"--change=ENV=PATH={BASE_PATH}", archive, name)
    return name


def pip_mounts(scratch: Path) -> list[str]:
    """Lends a build this machine's package index and certificates, which stay out of the image."""
    listed = output_of(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"^\S+\.(index-url|cert)='(.*)'$", listed, re.MULTILINE)
    settings = dict(reversed(found))  # pip lists the environment first, which wins over the files.
    mounts = {"/etc/pip.conf": str(scratch / "pip.conf")}
    if "cert" in settings:
        mounts["/etc/pip.pem"], settings["cert"] = settings["cert"], "/etc/pip.pem"
    lines = [f"{name} = {value}\n" for name, value in settings.items()]
    (scratch / "pip.conf").write_text("".join(["[global]\n", *lines]))
    return [f"--volume={outside}:{inside}:ro" for inside, outside in mounts.items()]


def build(name: str, base: str | None = None) -> str:
    """Builds one of DOCKERFILES, on its own base unless given another, and returns its name."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--network=host", *pip_mounts(Path(scratch))]
        options += [f"--build-arg=BASE={base}"] if base else []
        options += [f"--file={DOCKERFILES[name]}", f"--tag={name}"]
        subprocess.run(["podman", "build", *options, "."], cwd=ROOT, check=True)
    return f"localhost/{name}"


def megabytes(image: str) -> float:
    return int(output_of("podman", "image", "inspect", "--format={{.Size}}", image)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev images", description=__doc__)
    parser.add_argument("--only", choices=DOCKERFILES, help="build just this one")
    bases = parser.add_mutually_exclusive_group()
    bases.add_argument("--base", help="an image of Debian 12, in place of debian:12-slim")
    bases.add_argument(
        "--bootstrap", action="store_true", help="make the base from apt's mirror, with no registry"
    )
    args = parser.parse_args()
    base = bootstrap() if args.bootstrap else args.base
    for image in [build(name, base) for name in ([args.only] if args.only else DOCKERFILES)]:
        print(f"{image}: {megabytes(image):.0f} MB")


if __name__ == "__main__":
    main()
