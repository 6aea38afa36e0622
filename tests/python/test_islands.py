"""A process group under DDP or FSDP2 as one worker."""

import itertools
from collections import Counter

import pytest
import torch
from torch import nn

import island_runs
from forked_ranks import agreed, difference, forked_ranks
from support import job_status, new_sgd
from tools.ports import free_ports
from tools.processes import servers

SINGLES = [["one", 1], ["one", 1]]
MIXED = [["ddp", 2], ["fsdp", 2]]
EXACT_DELTA = {"density": 1, "recipe": "delta", "local_steps": 2}


@pytest.fixture(scope="module")
def ranks():
    with forked_ranks("island_runs") as run:
        yield run


@pytest.fixture
def run(ranks, start):
    """Each call is a new job, unless it names one."""
    shards, numbers = start(2), itertools.count()

    def run_islands(islands, name="train", **keywords):
        job = {"servers": servers(shards), "job": f"j{next(numbers)}"}
        return ranks(name, sum(size for _, size in islands), islands=islands, **(job | keywords))

    run_islands.shards = shards
    return run_islands


def traffic(result):
    """The elements that travel. The bytes include pings, whose number depends on the clock."""
    stats = result["stats"]
    return stats["density"] * (stats["dense_bytes_pushed"] + stats["dense_bytes_pulled"])


@pytest.mark.parametrize(
    ("islands", "options"),
    [
        (MIXED, {"sgd": True, "density": 1, "clip": 0.3}),
        (MIXED, EXACT_DELTA),
        ([["fsdp", 3], ["one", 1]], {**EXACT_DELTA, "clamp": 0.2}),
        ([["one", 1], ["fsdp", 2]], {**EXACT_DELTA, "overlap": True}),
        ([["ddp", 2], ["ddp", 2]], {"density": 1, "clip": 0.3}),
    ],
    ids=["dgc", "delta", "edits", "overlap", "gradient"],
)
def test_uncompressed_islands_are_single_workers_with_larger_batches(run, islands, options):
    options = {**options, "site": {"same_weights": False}}
    expected = agreed(run(SINGLES, **options))
    assert difference(agreed(run(islands, **options)), expected) < 2e-4


@pytest.mark.parametrize("plan", ["near", "far"])
def test_each_island_sends_what_one_worker_does_and_no_sliced_rank_holds_the_model(run, plan):
    singles, islands = (run(each, plan=plan, steps=32, guard=1) for each in (SINGLES, MIXED))
    agreed(islands)
    assert [each["place"] for each in islands] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    assert traffic(islands[0]) == pytest.approx(traffic(singles[0]), rel=0.05)
    assert traffic(islands[2]) == pytest.approx(traffic(singles[1]), rel=0.05)
    assert islands[2]["held"] + islands[3]["held"] == singles[0]["held"]
    assert islands[2]["held"] == pytest.approx(islands[3]["held"], rel=0.1)


def test_islands_pool_second_moments_as_single_workers_do(run):
    options = {**EXACT_DELTA, "plan": "near", "steps": 44}
    singles, islands = [*SINGLES, ["one", 1]], [*MIXED, ["one", 1]]
    expected = agreed(run(singles, **options))
    apart = difference(agreed(run(singles, share_moments=False, **options)), expected)
    assert difference(agreed(run(islands, **options)), expected) < apart / 4


def test_islands_go_in_lockstep_as_single_workers_do(run):
    options = {"plan": "near", "density": 1, "steps": 90, "site": {"width": 15, "skew": 8}}
    singles, islands = run(SINGLES, **options), run(MIXED, **options)
    assert islands[0]["stats"]["round"] == singles[0]["stats"]["round"] > 50
    apart = difference(agreed(run(SINGLES, local_steps=2, **options)), agreed(singles))
    assert difference(agreed(islands), agreed(singles)) < apart / 20


def test_islands_weigh_as_their_sizes_and_find_an_embedded_shard(ranks):
    model = island_runs.new_model(0, 64)
    optimizer = new_sgd(model)
    for step in range(6):
        optimizer.zero_grad()
        island_runs.loss_of(model, step, 32, 0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    results = ranks("train_in_proportion", 4, islands=[["fsdp", 3], ["ddp", 1]])
    assert difference(agreed(results), model.state_dict()) < 1e-6


def test_an_island_may_have_copies_of_its_slices_and_more_ranks_than_blocks(ranks):
    options = {"site": {"width": 2}, **EXACT_DELTA}
    expected = agreed(ranks("train", 1, islands=[["one", 1]], **options))
    assert difference(agreed(ranks("train", 4, islands=[["hsdp", 4]], **options)), expected) < 1e-5


def test_all_ranks_of_all_islands_end_with_the_same_buffers(run):
    weights = agreed(run(MIXED, site={"normed": True, "same_weights": False}))
    assert weights["1.running_mean"].abs().max() > 0


@pytest.mark.parametrize("options", [{"plan": "far"}, {"sgd": True, "plan": "sparse"}], ids=str)
def test_a_distributed_checkpoint_resumes_with_the_same_bits(run, tmp_path, options):
    options = {"name": "through_checkpoint", "job": "j", "folder": tmp_path, **options}
    whole = agreed(run(MIXED, save_at=11, **options))
    resumed = run(MIXED, resume=True, **options)
    assert [each["first"] for each in resumed] == [11] * 4
    assert difference(agreed(resumed), whole) == 0


def test_a_distributed_checkpoint_loads_onto_other_numbers_of_ranks(run, tmp_path):
    options = {"name": "through_checkpoint", "job": "j", "folder": tmp_path, **EXACT_DELTA}
    whole = agreed(run(MIXED, save_at=11, **options))
    resumed = run([["ddp", 3], ["fsdp", 3]], resume=True, **options)
    assert difference(agreed(resumed), whole) < 2e-4


def test_a_killed_shard_changes_no_bit_of_sliced_islands(ranks):
    options = {"islands": [["fsdp", 2], ["fsdp", 2]], "plan": "far", "local_steps": 2}
    calm, struck = (ranks("with_a_shard_fault", 4, fault=f, **options) for f in (None, "kill"))
    assert difference(agreed(struck), agreed(calm)) == 0


def test_the_ranks_of_a_sliced_island_reseed_a_shard_together(ranks):
    results = ranks("with_a_shard_fault", 2, islands=[["fsdp", 2]], fault="disk")
    assert agreed(results)["0.weight"].isfinite().all()
    assert results[0]["stats"]["steps"] == 16


def test_one_silent_rank_costs_the_others_only_its_islands_lease(run):
    results = run([["one", 1], ["fsdp", 2]], "with_a_stopped_rank", job="j", lease=2)
    assert all(each["steps"] >= 12 for each in results)
    assert job_status(run.shards[0])["evictions"] >= 1


def test_a_nan_on_one_rank_raises_on_all_and_changes_nothing(run):
    results = run([["fsdp", 2]], "with_an_error")
    assert all("'0.bias' holds NaN" in each["message"] for each in results)
    assert difference(agreed(results), agreed(run([["fsdp", 2]], steps=4))) == 0


def test_what_fsdp_cannot_do_is_refused_on_every_rank(run):
    for each in run([["fsdp", 2]], density=1, raises=True):
        assert 'which the recipe "gradient" needs' in each["error"]


def test_the_sampler_divides_a_sites_share_among_its_ranks(run):
    results = run([["ddp", 2], ["fsdp", 3]], "sampled", length=300)
    counts = Counter(each for result in results for each in result["seen"])
    assert set(counts) == set(range(300))
    assert min(counts.values()) == 2
    assert counts.total() - 600 <= 1 + 2  # The ranks that may need a sample for the last batch.


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "one"])
def test_sites_need_no_rendezvous_with_each_other(ranks, start, kind):
    job = {"GRADWIRE_SERVERS": servers(start()), "GRADWIRE_JOB": "j"}
    with free_ports(2) as ports:
        env = [
            {**job, "GRADWIRE_SITE": f" {site + 1} / 2\r", "MASTER_PORT": str(port)}
            for site, port in enumerate(ports)
        ]
        results = ranks("at_a_site", 4, kind=kind, site_size=2, env=env, raises=kind == "one")
    if kind == "one":
        assert all("a site is one worker, but this one has 2" in r["error"] for r in results)
    else:
        assert [each["place"] for each in results] == [(0, 2), (0, 2), (1, 2), (1, 2)]


def test_a_wrapper_that_spans_the_job_is_only_passed_through(ranks):
    kept, removed = (agreed(ranks("in_place_of_ddp", keeps_ddp=each)) for each in (True, False))
    assert difference(kept, removed) == 0
    assert not torch.equal(kept["0.weight"], island_runs.new_model(0, 64)[0].weight)
