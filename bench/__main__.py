import argparse
import importlib
import sys

NAMES = [
    "speed",
    "links",
    "home",
    "home_race",
    "sites",
    "faults",
    "fill",
    "race",
    "scale",
    "memory",
    "recovery",
    "quality",
    "federated",
    "codecs",
    "allreduce",
    "gossip",
]

parser = argparse.ArgumentParser(prog="./dev bench", description="By default, all of them.")
parser.add_argument("name", nargs="?", choices=NAMES)
chosen = parser.parse_args(sys.argv[1:2]).name
for name in [chosen] if chosen else NAMES:
    importlib.import_module(f"bench.{name}").main(sys.argv[2:])
