"""Cross-builds the worker library for aarch64, and checks under QEMU that no bit changes."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools.images import BASE_RELEASE, debian_mirror
from tools.processes import ROOT, fleet, output_of, reaped, servers, spawn, wait_for_all

PROJECT = ROOT / "tests/aarch64"
BUILD = ROOT / "build/aarch64"
SYSROOT, CROSS, NATIVE = BUILD / "sysroot", BUILD / "cross", BUILD / "native"
LIBRARIES = (
    "cppzmq-dev,libflatbuffers-dev,libgmock-dev,libhwy-dev,libsodium-dev,libspdlog-dev,"
    "libstdc++-12-dev,libxxhash-dev,libzmq3-dev,nlohmann-json3-dev"
)
NEON_CPU = "neoverse-n1"
# Each width of SVE runs other code, or the same on other numbers of lanes.
CPUS = (NEON_CPU, "max,sve128=on", "max,sve256=on", "max,sve512=on")


def unpack_libraries() -> None:
    """Into a folder of their own, so that this machine's dpkg needs no second architecture."""
    stamp = SYSROOT / "libraries"
    if stamp.exists() and stamp.read_text() == LIBRARIES:
        return
    if SYSROOT.exists():
        shutil.rmtree(SYSROOT)
    SYSROOT.mkdir(parents=True)
    options = ["--quiet", "--variant=extract", "--architectures=arm64", f"--include={LIBRARIES}"]
    output_of("mmdebstrap", *options, BASE_RELEASE, SYSROOT, debian_mirror())
    for link in SYSROOT.rglob("*.so*"):
        if link.is_symlink() and (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(os.path.relpath(SYSROOT / target.relative_to("/"), link.parent))
    stamp.write_text(LIBRARIES)


def build(folder: Path, targets: Sequence[str], *settings: str) -> None:
    release = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG"]
    quick = ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    quick += ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"]
    output_of("cmake", "-S", PROJECT, "-B", folder, "-GNinja", *release, *quick, *settings)
    jobs = f"--parallel={os.cpu_count()}"
    subprocess.run(["cmake", "--build", folder, jobs, "--target", *targets], check=True)


def emulated(program: str, cpu: str = NEON_CPU) -> list[object]:
    return ["qemu-aarch64", "-cpu", cpu, "-L", SYSROOT, CROSS / program]


def compare_digests() -> None:
    best = output_of(NATIVE / "digests").split()[0]
    expected = output_of(NATIVE / "digests", best).splitlines()
    for cpu in CPUS:
        name = output_of(*emulated("digests", cpu)).split()[0]
        if not name.startswith("NEON" if cpu == NEON_CPU else "SVE"):
            sys.exit(f"the kernels chose {name} on the processor {cpu}")
        found = output_of(*emulated("digests", cpu), name).splitlines()
        if wrong := [ours for ours, theirs in zip(found, expected, strict=True) if ours != theirs]:
            sys.exit("\n".join([f"{name} on {cpu} differs from {best} in:", *wrong]))
        print(f"{name} on {cpu}: all {len(found)} digests equal those of {best}", flush=True)


def train(*ranks: Sequence[object]) -> set[str]:
    """Runs a job on two of this machine's shards, and returns the hashes of the ranks' weights."""
    with tempfile.TemporaryDirectory() as scratch, fleet(Path(scratch), 2) as shards:
        job = {"GRADWIRE_SERVERS": servers(shards), "GRADWIRE_JOB": "j", "WORLD_SIZE": len(ranks)}
        with reaped([]) as processes:
            for rank, command in enumerate(ranks):
                env = {**job, "RANK": rank, "GRADWIRE_LOG_LEVEL": "warning"}
                processes.append(spawn(command, env, stdout=subprocess.PIPE))
            wait_for_all(processes)
            return {process.communicate()[0].strip() for process in processes}


def compare_jobs() -> None:
    native = [NATIVE / "rank"]
    hashes = train(native, native) | train(emulated("rank"), native)
    if len(hashes) != 1:
        sys.exit(f"a job with an aarch64 worker ends with other weights: {sorted(hashes)}")
    print("A job with an aarch64 worker ends with the same weights as one without")


def main() -> None:
    unpack_libraries()
    cross = [f"--toolchain={PROJECT / 'toolchain.cmake'}", f"-DCMAKE_SYSROOT={SYSROOT}"]
    build(CROSS, ["all"], *cross)
    build(NATIVE, ["digests", "rank"])
    print(output_of(*emulated("compression_test"), "--gtest_brief=1"), end="", flush=True)
    compare_digests()
    compare_jobs()


if __name__ == "__main__":
    main()
