import os
from contextlib import ExitStack

import pytest
import torch

from tools.processes import fleet


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    torch.set_num_threads(1)
    for name in list(os.environ):
        if name.startswith(("GRADWIRE_", "MASTER_")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.fixture
def start(tmp_path):
    """Starts real shard processes on RocksDB, and ends them after the test."""
    with ExitStack() as stack:

        def start_fleet(count=1, name="fleet", **options):
            return stack.enter_context(fleet(tmp_path / name, count, **options))

        yield start_fleet
