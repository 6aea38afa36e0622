"""Runs each fuzz target from its seed inputs, briefly by default."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The inputs of a short run. One that is a whole conversation takes 10 to 100 times as long.
RUNS = {
    **dict.fromkeys(("requests", "host", "responses", "peers"), 2_000),
    **dict.fromkeys(("store", "update", "block", "safetensors", "extras", "text"), 10_000),
    "session": 10_000,
}


def fuzz(build: Path, target: str, runs: int, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as corpus:
        flags = [f"-runs={runs}", f"-seed={seed}", f"-artifact_prefix={build}/{target}-"]
        result = subprocess.run(
            [build / "fuzz", *flags, "-timeout=20", "-max_len=16384", corpus],
            env={**os.environ, "GRADWIRE_FUZZ_TARGET": target, "GRADWIRE_FUZZ_SEEDS": corpus},
            stderr=subprocess.PIPE,
            errors="replace",
        )
    lines = result.stderr.splitlines()
    print(f"fuzz {target}:", "\n".join(lines[-60:]) if result.returncode else lines[-1], flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--runs", type=int, help="inputs for each target")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(
            pool.map(lambda name: fuzz(args.build, name, args.runs or RUNS[name], args.seed), RUNS)
        )
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
