"""Follows a Dockerfile in clean Debian roots, and runs the result, with no container engine.

It knows only the instructions and forms that our Dockerfiles use, and refuses the rest. Every
mount is in a namespace that ends with its command. Needs root.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from string import Template

from tools.processes import output_of

BASE_IMAGE = "debian:12-slim"
BASE_RELEASE = "bookworm"
BASE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# As in the base image, apt keeps neither packages nor its caches.
BASE_APT_CONFIG = """APT::Keep-Downloaded-Packages "false";
Dir::Cache { pkgcache ""; srcpkgcache ""; };
DPkg::Options { "--force-unsafe-io"; };
"""
# Killing a command with this prefix ends all of its processes and mounts. bubblewrap alone cannot
# end a child that has changed its user.
CONTAINED = ("unshare", "--mount-proc", "--pid", "--fork", "--kill-child")


@dataclass
class Image:
    root: Path
    env: dict[str, str] = field(default_factory=lambda: {"PATH": BASE_PATH})
    workdir: PurePosixPath = field(default_factory=lambda: PurePosixPath("/"))
    user: str = "0:0"
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)

    def path(self, inside: str) -> Path:
        return self.root / (self.workdir / inside).relative_to("/")

    def command(
        self,
        arguments: Sequence[object] = (),
        env: Mapping[str, object] | None = None,
        volumes: Mapping[str, Path] | None = None,
    ) -> list[str]:
        """Like `docker run --read-only --cap-drop ALL`, on the caller's network."""
        mounts: list[object] = ["--ro-bind", self.root, "/"]
        for inside, outside in (volumes or {}).items():
            mounts += ["--bind", outside, inside]
        program = [*self.entrypoint, *(arguments or self.cmd)]
        return self._enter(mounts, env or {}, ["--bounding-set=-all", "--inh-caps=-all", *program])

    def run_step(self, script: str, env: Mapping[str, str]) -> None:
        """A RUN instruction. It reaches the mirrors as this machine's apt and pip do."""
        mounts: list[object] = ["--bind", self.root, "/", "--tmpfs", "/run"]
        mounts += ["--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"]
        pip = pip_settings()
        if certificates := pip.get("PIP_CERT"):
            pip["PIP_CERT"] = "/run/certificates.pem"
            mounts += ["--ro-bind", certificates, pip["PIP_CERT"]]
        subprocess.run(self._enter(mounts, {**pip, **env}, ["/bin/sh", "-c", script]), check=True)

    def _enter(
        self, mounts: Sequence[object], env: Mapping[str, object], setpriv: Sequence[object]
    ) -> list[str]:
        uid, gid = map(int, self.user.split(":"))
        words = [*CONTAINED, "bwrap", *mounts, "--dev", "/dev", "--proc", "/proc"]
        words += ["--chdir", self.workdir, "--unshare-pid", "--as-pid-1", "--clearenv"]
        for name, value in {**self.env, **env}.items():
            words += ["--setenv", name, value]
        words += ["setpriv", "--reuid", uid, "--regid", gid, "--clear-groups"]
        return [str(word) for word in (*words, *setpriv)]


def pip_settings() -> dict[str, str]:
    """This machine's index and certificates, as pip's variables."""
    listed = output_of(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"^\S+\.(index-url|cert)='(.*)'$", listed, re.MULTILINE)
    # pip lists the environment first, and that wins over the files.
    return {f"PIP_{name.upper().replace('-', '_')}": value for name, value in reversed(found)}


def bootstrap(root: Path) -> None:
    """Makes the stand-in for the base image, from the mirror that this machine's apt uses."""
    query = ["--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {BASE_RELEASE}"]
    mirrors = output_of("apt-get", "indextargets", *query).split()
    if not mirrors:
        raise LookupError(f"apt knows no mirror of Debian {BASE_RELEASE}. Run apt-get update")
    command = ["debootstrap", "--variant=minbase", BASE_RELEASE, str(root), mirrors[0]]
    subprocess.run([*CONTAINED, *command], check=True, stdout=subprocess.DEVNULL)
    for downloads in ("var/cache/apt", "var/lib/apt/lists"):
        shutil.rmtree(root / downloads)
        (root / downloads).mkdir()
    (root / "etc/apt/apt.conf.d/base-image").write_text(BASE_APT_CONFIG)


def copy_context(source: Path, destination: Path) -> None:
    """Copies what .dockerignore lets through."""
    ignored: set[Path] = set()
    for pattern in lines(source / ".dockerignore"):
        if pattern.startswith("!"):
            raise NotImplementedError(f".dockerignore: {pattern}")
        ignored.update(source.glob(pattern))
    shutil.copytree(
        source,
        destination,
        symlinks=True,
        ignore=lambda folder, names: [name for name in names if Path(folder, name) in ignored],
    )


def lines(file: Path) -> Iterator[str]:
    """Without comments and blank lines, and with continued lines joined."""
    text = re.sub(r"(?m)^[ \t]*#.*\n", "", file.read_text()).replace("\\\n", "")
    return filter(None, map(str.strip, text.splitlines()))


def copy(source: Path, folder: Path) -> None:
    """As COPY does: a file goes into `folder`, and of a folder only the contents."""
    folder.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, folder, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy2(source, folder)


def build(dockerfile: Path, context: Path, base: Path, folder: Path) -> Image:
    """Returns the last stage. Its files are all that it leaves in `folder`."""
    sources = {"": folder / "context"}  # What COPY can read, by the name in its --from.
    copy_context(context, sources[""])
    for number, line in enumerate(lines(dockerfile)):
        print(f"{dockerfile}: {line}", flush=True)
        instruction, rest = line.split(maxsplit=1)
        match instruction, shlex.split(rest):
            case "FROM", [name, *alias] if name == BASE_IMAGE:
                image = Image(folder / f"stage{number}")
                arguments: dict[str, str] = {}
                subprocess.run(["cp", "--archive", base, image.root], check=True)
                sources[alias[-1] if alias else image.root.name] = image.root
            case "RUN", _ if not rest.startswith(("[", "--")):
                image.run_step(rest, arguments)
            case "COPY", [source, into] if into.endswith("/"):
                copy(sources[""] / source, image.path(into))
            case "COPY", [flag, source, into] if flag.startswith("--from=") and into.endswith("/"):
                copy(sources[flag.removeprefix("--from=")] / source.lstrip("/"), image.path(into))
            case "WORKDIR", [path]:
                image.workdir /= path
                image.path(".").mkdir(parents=True, exist_ok=True)
            case "ENV", pairs:
                expanded = (Template(pair).substitute(image.env) for pair in pairs)
                image.env |= dict(pair.split("=", 1) for pair in expanded)
            case "ARG", [pair]:
                name, _, arguments[name] = pair.partition("=")
            case "USER", [user]:
                image.user = user
            case "EXPOSE", ports:
                image.ports += map(int, ports)
            case "ENTRYPOINT", _:
                image.entrypoint = json.loads(rest)
            case "CMD", _:
                image.cmd = json.loads(rest)
            case _:
                raise NotImplementedError(f"{dockerfile}: {line}")
    for root in set(sources.values()) - {image.root}:
        shutil.rmtree(root)
    return image


def megabytes(root: Path) -> float:
    return int(output_of("du", "--summarize", "--bytes", root).split()[0]) / 1e6
