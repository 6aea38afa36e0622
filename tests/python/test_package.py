"""pip install, from the wheel and from a git URL, and then use from outside the checkout."""

import re
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

import gradwire
from containers import needs_podman, private_store, run
from support import train
from tools import images
from tools.processes import ROOT, output_of
from tools.wheel import PLATFORM, TOOLCHAIN

pytestmark = pytest.mark.long

# What every Linux that manylinux covers has.
SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}

# Trains against the installed program, and prints where gradwire came from and the weights' digest.
TRAINER = """
import sys
from pathlib import Path
import torch
import gradwire
from support import train
from tools.processes import fleet

torch.set_num_threads(1)
with fleet(Path("installed-shards"), 2) as shards:
    print(gradwire.__file__, train(shards, 2, until=10))
"""

TYPED = """
import gradwire
from gradwire import _core

def look(optimizer: gradwire.Optimizer) -> None:
    reveal_type(optimizer.rank)
    reveal_type(_core.VERSION)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of(ROOT / "dev", "wheel", "--output", folder)
    (wheel,) = folder.iterdir()
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")
    return wheel


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    output_of(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel)
    (root,) = folder.iterdir()
    return root


@pytest.fixture(scope="module")
def portable_python(tmp_path_factory):
    """Of our version, for roots that have another. It must use their libstdc++, not its own."""
    folder = tmp_path_factory.mktemp("python") / "environment"
    wanted = ["python={}.{}".format(*sys.version_info), "pip"]
    output_of("micromamba", "create", "-yq", "--prefix", folder, "-c", "conda-forge", *wanted)
    for library in (*folder.glob("lib/libstdc++*"), *folder.glob("lib/libgcc_s*")):
        library.unlink()
    return folder


def new_environment(folder):
    """It borrows torch from ours, but not gradwire, which only our own .pth file adds."""
    venv.create(folder, with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return folder


def check_installation(environment, start, folder):
    python, program = environment / "bin/python", environment / "bin/gradwire"
    assert output_of(program, "--version") == f"gradwire {gradwire.__version__}\n"
    shown = output_of(python, "-m", "pip", "show", "gradwire", cwd=folder)
    assert f"Version: {gradwire.__version__}\n" in shown

    shutil.copytree(ROOT / "tools", folder / "tools")
    shutil.copy(ROOT / "tests/python/support.py", folder)
    trained = output_of(python, "-c", TRAINER, env={"GRADWIRE_PROGRAM": program}, cwd=folder)
    module, weights = trained.split()
    assert Path(module).is_relative_to(environment)
    assert weights == train(start(2), 2, until=10)

    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python]
    revealed = re.findall(
        r'type is "(?:builtins\.)?(.*)"', output_of(*mypy, "-c", TYPED, cwd=folder)
    )
    assert revealed == ["int", "str"]


def test_the_wheel_installs_the_typed_module_and_the_program(wheel, start, tmp_path):
    environment = new_environment(tmp_path / "environment")
    output_of(environment / "bin/pip", "install", wheel)
    check_installation(environment, start, tmp_path)


def test_the_program_runs_from_outside_site_packages_and_without_torch(wheel, tmp_path):
    venv.create(tmp_path / "bare", with_pip=True)
    target = tmp_path / "target"
    output_of(tmp_path / "bare/bin/pip", "install", "--no-deps", "--target", target, wheel)
    printed = output_of(target / "bin/gradwire", "--version", env={"PYTHONPATH": target})
    assert printed == f"gradwire {gradwire.__version__}\n"


def test_the_wheel_is_self_contained(unpacked):
    (module,) = unpacked.glob("gradwire/_core.*.so")
    for binary in (module, unpacked / "gradwire/bin/gradwire"):
        found = dict(re.findall(r"(\S+?)\.so\S* => (\S+)", output_of("ldd", binary)))
        outside = {name for name, path in found.items() if not Path(path).is_relative_to(unpacked)}
        assert outside <= SYSTEM_LIBRARIES
        assert any(name.startswith("libzmq") for name in found)
    assert not re.search("libtorch|libc10|librocksdb", output_of("ldd", module))


def test_the_wheels_program_serves_on_the_oldest_glibc_and_shares_its_data_with_ours(
    wheel, unpacked, start, monkeypatch
):
    assert wheel.name.endswith(f"-{PLATFORM}.whl")
    glibc = TOOLCHAIN / "x86_64-conda-linux-gnu/sysroot/lib64"
    ours = start(name="ours")
    *_, expected = (train(ours, 1, until, if_exists="resume") for until in (5, 10, 15))
    (shard,) = start()
    train([shard], 1, until=5, if_exists="resume")
    assert shard.stop() == 0

    with monkeypatch.context() as patch:
        patch.setattr("tools.processes.PROGRAM", unpacked / "gradwire/bin/gradwire")
        shard.prefix = [glibc / "ld-linux-x86-64.so.2", "--library-path", glibc]
        shard.start()
    assert "libc-2.28.so" in Path(f"/proc/{shard.process.pid}/maps").read_text()
    train([shard], 1, until=10, if_exists="resume")
    assert shard.stop() == 0

    shard.prefix = []
    shard.start()
    assert train([shard], 1, until=15, if_exists="resume") == expected


@needs_podman
@pytest.mark.parametrize("release", ["bullseye", "trixie"], ids=["Debian 11", "Debian 13"])
def test_the_wheel_trains_in_a_clean_root(wheel, portable_python, start, release):
    mounts = {
        wheel.parent: "/dist",
        portable_python: "/python",
        site.getsitepackages()[0]: "/borrowed",
        ROOT / "tools": "/borrowed-tools/tools",
        ROOT / "tests/python/support.py": "/borrowed-tools/support.py",
    }
    script = """
        /python/bin/python -m pip install --quiet --no-index --no-deps --target /site /dist/*.whl
        exec /python/bin/python -c "$0"
    """
    env = {
        "GRADWIRE_PROGRAM": "/site/gradwire/bin/gradwire",
        "PYTHONPATH": "/site:/borrowed:/borrowed-tools",
    }
    flags = [f"--volume={outside}:{inside}:ro" for outside, inside in mounts.items()]
    own_library = "assert '/usr/lib/x86_64-linux-gnu/libstdc++' in open('/proc/self/maps').read()"
    with private_store():
        root = images.bootstrap("localhost/clean", release)
        status, output = run(root, "sh", "-ec", script, TRAINER + own_library, flags=flags, env=env)
    assert status == 0, output
    assert f"/site/gradwire/__init__.py {train(start(2), 2, until=10)}\n" in output


def test_the_wheel_has_a_notice_for_each_library(unpacked):
    (notices,) = unpacked.glob("*.dist-info/licenses/third-party")
    libraries = {file.name for file in (unpacked / "gradwire/lib").iterdir()}
    for file in (unpacked / "gradwire.libs").iterdir():
        assert file.name.partition("-")[0] in {name.partition(".")[0] for name in libraries}
    index = (notices / "README").read_text()
    for package in ("zeromq", "rocksdb", "libstdcxx", "libhwy1", "nanobind", "robin-map", "cli11"):
        assert re.search(rf"^{package}\b", index, re.MULTILINE)
        texts = [file.read_text() for file in (notices / package).rglob("*") if file.is_file()]
        assert "copyright" in "".join(texts).lower()
        for name in re.findall(r"common-licenses/([\w.+-]*\w)", "".join(texts)):
            assert (notices / "common-licenses" / name).exists()
    assert (notices / "common-licenses/GPL-3").exists()


def test_a_git_url_installs_the_typed_module_and_the_program(start, tmp_path):
    """This builds what is committed."""
    environment = new_environment(tmp_path / "environment")
    commit = output_of("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    output_of(environment / "bin/pip", "install", f"git+{ROOT.as_uri()}@{commit}")
    check_installation(environment, start, tmp_path)
