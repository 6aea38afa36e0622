"""The quality suite compares like with like."""

from dataclasses import replace

import pytest

from bench.suite import training
from bench.suite.runs import RUNS


@pytest.mark.parametrize("name", ["regression-adam", "regression-sgd"])
def test_its_dense_training_is_gradwires_with_nothing_compressed(name):
    run = replace(RUNS[name], steps=20, rate=0.01)
    dense, ours = training.densely(run, 0), training.by_gradwire(run, 0, {"density": 1})
    assert ours.loss == pytest.approx(dense.loss, rel=1e-4)
    assert dense.loss < dense.first_loss == ours.first_loss


def test_its_runs_repeat():
    run = replace(RUNS["regression-adam"], steps=20)
    assert len({training.by_gradwire(run, 0, {}).loss for _ in range(2)}) == 1


@pytest.mark.parametrize("name", ["regression-adam", "tiny-cnn-sgd"])
def test_the_defaults_train_at_a_rate_that_is_barely_stable(name):
    """Under the plan sparse these end 11 and 1.8 times as high."""
    dense, ours = training.densely(RUNS[name], 0), training.by_gradwire(RUNS[name], 0, {})
    assert ours.loss < 1.25 * dense.loss
    assert ours.ratio > 20
