"""Two islands under default settings, against dense training on the same batches."""

import pytest

from bench.suite import judge
from bench.suite.runs import RUNS
from forked_ranks import forked_ranks

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["gpt-adamw", "wide-mlp-adamw", "wide-cnn-sgd"])
def test_islands_end_near_dense_trainings_loss(name, monkeypatch):
    monkeypatch.setenv("RANK_SECONDS", "1800")
    judge.KEPT.mkdir(parents=True, exist_ok=True)
    goal = judge.dense(name, 0, RUNS[name].rate).loss
    with forked_ranks("island_quality_runs") as ranks:
        result = ranks("train", 4, run_name=name)[0]
    print(f"\n{name}: {result['loss'] / goal - 1:+.1%} at {result['ratio']:.0f}x")
    assert result["loss"] < 1.05 * goal
