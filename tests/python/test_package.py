"""pip install, from the wheel and from a git URL, and then use from outside the checkout."""

import re
import shutil
import site
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import gradwire
from support import train
from tools.processes import ROOT, output_of

pytestmark = pytest.mark.long

# What every Linux that manylinux covers has.
SYSTEM_LIBRARIES = {"libc", "libgcc_s", "libm", "libpthread", "libresolv", "libstdc++", "libz"}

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
    module, digest = trained.split()
    assert Path(module).is_relative_to(environment)
    assert digest == train(start(2), 2, until=10)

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


def test_the_wheel_is_self_contained(wheel, tmp_path):
    assert "manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    (module,) = tmp_path.glob("gradwire/_core.*.so")
    for binary in (module, tmp_path / "gradwire/bin/gradwire"):
        binary.chmod(0o755)
        found = dict(re.findall(r"(\S+?)\.so\S* => (\S+)", output_of("ldd", binary)))
        outside = {name for name, path in found.items() if not Path(path).is_relative_to(tmp_path)}
        assert outside <= SYSTEM_LIBRARIES
        assert any(name.startswith("libzmq") for name in found)
    assert not re.search("libtorch|libc10|librocksdb", output_of("ldd", module))


def test_the_wheel_has_a_notice_for_each_library(wheel):
    root = zipfile.Path(wheel)
    notices = root / f"gradwire-{gradwire.__version__}.dist-info/licenses/third-party"
    libraries = [re.sub(r"-[0-9a-f]{8}\.", ".", f.name) for f in (root / "gradwire.libs").iterdir()]
    owners = output_of("dpkg-query", "--search", *(f"*/{library}" for library in libraries))
    packages = {line.partition(":")[0] for line in owners.splitlines()}
    assert {"libzmq5", "librocksdb7.8", "libkeyutils1"} <= packages
    for package in (*packages, "nanobind", "robin-map", "libcli11-dev"):
        text = (notices / package / "copyright").read_text()
        assert "copyright" in text.lower()
        for name in re.findall(r"common-licenses/([\w.+-]*\w)", text):
            assert (notices / "common-licenses" / name).exists()


def test_a_git_url_installs_the_typed_module_and_the_program(start, tmp_path):
    """This builds what is committed."""
    environment = new_environment(tmp_path / "environment")
    commit = output_of("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    output_of(environment / "bin/pip", "install", f"git+{ROOT.as_uri()}@{commit}")
    check_installation(environment, start, tmp_path)
