import argparse
import sys

from bench import federated, quality, recovery, speed

BENCHMARKS = {
    "speed": speed.main,
    "quality": quality.main,
    "recovery": recovery.main,
    "federated": federated.main,
}

parser = argparse.ArgumentParser(prog="./dev bench")
parser.add_argument("name", choices=BENCHMARKS)
BENCHMARKS[parser.parse_args(sys.argv[1:2]).name](sys.argv[2:])
