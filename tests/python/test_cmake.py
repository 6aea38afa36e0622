"""cmake --install, the separate project in tests/consumer, and builds that lack a library."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import gradwire
from tools.processes import ROOT, output_of

BUILD = ROOT / "build/release"
CONSUMER = ROOT / "tests/consumer"
TORCH_ROOT = Path(torch.__file__).parent


def configure(source, build, env=None, **variables):
    """Returns CMake's exit status, and what it printed with the line breaks taken out."""
    defines = [f"-D{name}={value}" for name, value in variables.items()]
    result = subprocess.run(
        ["cmake", "-G", "Ninja", "-S", source, "-B", build, *defines],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def build_and_run(build, program, **variables):
    status, printed = configure(CONSUMER, build, **variables)
    assert status == 0, printed
    output_of("cmake", "--build", build, "--target", program)
    return output_of(build / program).split()


def install(build, folder, *flags):
    """The result is moved, so that nothing in it can depend on where it was put."""
    output_of("cmake", "--install", build, "--prefix", folder / "first", *flags)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(BUILD, tmp_path_factory.mktemp("installed"))


def test_installs_the_program_and_a_closed_set_of_headers(prefix):
    assert output_of(prefix / "bin/gradwire", "--version") == f"gradwire {gradwire.__version__}\n"
    for header in (prefix / "include").rglob("*.h"):
        for included in re.findall(r'#include "(.*)"', header.read_text()):
            assert (prefix / "include" / included).exists(), "add it to cmake/Install.cmake"


def test_a_consumer_of_the_worker_needs_no_libtorch(prefix, tmp_path):
    printed = build_and_run(
        tmp_path, "with_worker", CMAKE_PREFIX_PATH=prefix, GRADWIRE_TORCH_ROOT=tmp_path / "none"
    )
    assert printed == [gradwire.__version__, "9", "8", "6"]
    assert not re.search("libtorch|librocksdb", output_of("ldd", tmp_path / "with_worker"))
    assert build_and_run(tmp_path, "with_collectives") == ["2", "4"]


def test_the_torch_component_says_why_it_is_unusable(prefix, tmp_path):
    def refusal(prefix, root):
        variables = {"gradwire_ROOT": prefix, "GRADWIRE_TORCH_ROOT": root, "COMPONENTS": "torch"}
        status, printed = configure(CONSUMER, tmp_path / "build", gradwire_DIR="", **variables)
        assert status != 0
        return printed

    other = tmp_path / "libtorch"
    assert f"no LibTorch in {other}" in refusal(prefix, other)

    version_file = other / "share/cmake/Torch/TorchConfigVersion.cmake"
    version_file.parent.mkdir(parents=True)
    version_file.write_text('set(PACKAGE_VERSION "2.1.0")\n')
    built_with = torch.__version__.partition("+")[0]
    assert f"LibTorch {built_with}, but {other} has 2.1.0" in refusal(prefix, other)

    worker_only = install(BUILD, tmp_path, "--component", "worker")
    assert "-DGRADWIRE_TORCH=ON" in refusal(worker_only, TORCH_ROOT)


def test_a_consumer_that_lacks_a_library_is_told_its_package(prefix, tmp_path):
    variables = {"CMAKE_PREFIX_PATH": prefix, "CMAKE_DISABLE_FIND_PACKAGE_spdlog": "ON"}
    status, printed = configure(CONSUMER, tmp_path, **variables)
    assert status != 0
    assert "apt-get install libspdlog-dev" in printed


def test_a_build_names_every_missing_package_at_once(tmp_path):
    """It may look for nothing outside an empty folder, apart from the tools."""
    status, printed = configure(
        ROOT,
        tmp_path / "build",
        {"PKG_CONFIG_LIBDIR": str(tmp_path)},
        CMAKE_FIND_ROOT_PATH=tmp_path,
        CMAKE_FIND_ROOT_PATH_MODE_INCLUDE="ONLY",
        CMAKE_FIND_ROOT_PATH_MODE_PACKAGE="ONLY",
        FLATC="OFF",
    )
    assert status != 0
    named = re.search(r"apt-get install (.*?) Call Stack", printed)[1].split()
    paragraph = re.search(
        r"# To build the C\+\+.*\n((?:.+\n)+)", (ROOT / "packages.txt").read_text()
    )
    assert set(named) == set(paragraph[1].split()) - {"g++", "cmake", "ninja-build", "pkgconf"}


def test_warnings_are_no_errors_in_a_users_build(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(parent CXX)\n"
        f"set(CMAKE_COMPILE_WARNING_AS_ERROR ON)\nadd_subdirectory({ROOT} gradwire)\n"
    )
    for source, build in ((ROOT, tmp_path / "alone"), (tmp_path, tmp_path / "within")):
        status, printed = configure(source, build)
        assert status == 0, printed
        rules = (build / "build.ninja").read_text()
        assert "-Wall" in rules
        assert "-Werror" not in rules


@pytest.mark.long
def test_a_consumer_of_the_torch_face(prefix, tmp_path):
    assert build_and_run(tmp_path, "with_torch", CMAKE_PREFIX_PATH=prefix) == ["5"]


@pytest.mark.long
def test_find_package_torch_serves_the_build_and_its_consumer(tmp_path):
    cuda = torch.version.cuda is not None
    if cuda and not shutil.which("nvcc"):
        pytest.skip("the CMake files of a CUDA build of torch need the CUDA toolkit")
    build = tmp_path / "gradwire"
    status, printed = configure(
        ROOT,
        build,
        CMAKE_PREFIX_PATH=TORCH_ROOT,
        CMAKE_UNITY_BUILD="ON",
        CMAKE_UNITY_BUILD_BATCH_SIZE=16,
        GRADWIRE_PROGRAM="OFF",
        GRADWIRE_TORCH="ON",
    )
    assert status == 0, printed
    assert "Found Torch" in printed
    output_of("cmake", "--build", build, "--parallel", os.cpu_count())
    places = f"{install(build, tmp_path)};{TORCH_ROOT}"
    printed = build_and_run(
        tmp_path / "consumer",
        "with_torch",
        CMAKE_PREFIX_PATH=places,
        FIND_TORCH="ON",
        # Torch's own NCCL, ahead of an older one that may lie in the toolkit's folder.
        CMAKE_EXE_LINKER_FLAGS=f"-Wl,-rpath,{TORCH_ROOT.parent}/nvidia/nccl/lib",
    )
    assert printed == ["5"]
