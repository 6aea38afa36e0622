"""Runs clang-tidy on every C++ source, a unity file at a time, with a build's own flags."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.processes import ROOT

# Other people's code, and copies of ours that a test edits.
SKIPPED_TARGETS = ("nanobind-static", "mutants")
# Older versions also match every check against system headers, which doubles the time.
PROGRAM = "clang-tidy-22"


def tidy(arguments: list[str]) -> bool:
    config = f"--config-file={ROOT / '.clang-tidy'}"
    result = subprocess.run(
        [PROGRAM, "--quiet", config, *arguments], capture_output=True, text=True
    )
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    # The fuzz targets are in no GCC build.
    includes = [f"-I{ROOT}", f"-I{build}/include", f"-isystem{build}/generated"]
    jobs = [[str(ROOT / "tests/fuzz/targets.cc"), "--", "-std=c++20", *includes]]
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if any(f"/{target}.dir/" in entry["command"] for target in SKIPPED_TARGETS):
            continue
        if entry["file"].endswith(".cu"):  # Its flags are nvcc's.
            continue
        words = entry["command"].split()
        flags = [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]
        flags += [word for word in words if word.startswith(("-I", "-D", "-std"))]
        jobs.append([entry["file"], "--", *(flag.replace('\\"', '"') for flag in flags)])
    jobs.sort(key=lambda job: "/torch/include" not in " ".join(job))  # The slowest first.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(tidy, jobs))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} translation units are clean")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
