"""gradwire.lightning beside DDPStrategy, on a small regression."""

import pytest
import torch

from forked_ranks import agreed, difference, forked_ranks
from support import job_status, on


@pytest.fixture(scope="module")
def run():
    with forked_ranks("lightning_runs") as runner:
        yield runner


@pytest.mark.parametrize(
    "arguments",
    [
        {"accumulate_grad_batches": 2, "own_seed": True},
        {"module": {"optimizer": "sgd"}, "runs": 2, "max_epochs": 1},
        {"module": {"manual": "wrapped"}},
        {
            "module": {"optimizer": "sgd", "clamp": 0.1},
            "gradient_clip_val": 0.05,
            "scaler": True,
            "averaging": "swa",
        },
        {"module": {"optimizer": "schedule-free"}, "gradient_clip_val": 0.05, "averaging": "ema"},
    ],
    ids=["adamw-accumulating", "sgd-twice", "manual", "clamp-clip-swa", "schedule-free-clip-ema"],
)
def test_with_nothing_compressed_it_is_ddp(run, arguments):
    stock = run("fit", stock=True, **arguments)
    ours = run("fit", options={"density": 1}, **arguments)
    assert difference(agreed(ours), agreed(stock)) < 1e-5
    for one, other in zip(ours, stock, strict=True):
        assert one["losses"] == pytest.approx(other["losses"], abs=1e-5)
        assert one["rates"] == other["rates"]
        assert "lr_scheduler.step()" not in one["warnings"]
    assert stock[0]["broadcasts"] >= 2
    assert ours[0]["broadcasts"] == arguments.get("own_seed", False)


def test_validation_checkpoints_and_the_end_have_the_shared_weights_and_buffers(run, tmp_path):
    checkpoints = {"dirpath": tmp_path, "filename": "{step}", "every_n_train_steps": 7}
    results = run("fit", module={"norm": True}, checkpoints=checkpoints)
    assert difference(results[0]["stepped"][5], results[1]["stepped"][5]) > 0
    agreed([each["validated"] for each in results], 5)
    saved = torch.load(tmp_path / "step=14.ckpt", weights_only=True)["state_dict"]
    (own_file,) = tmp_path.glob("*rank1-of-2.gradwire")
    ours = torch.load(own_file, weights_only=True)["optimizer"]["gradwire"]
    shared = {name: arrays["weights"] for name, arrays in ours["tensors"].items()}
    assert difference(saved, {**shared, **ours["buffers"]}) == 0
    assert difference(agreed(results, "ended"), agreed(results)) == 0
    assert results[0]["broadcasts"] == 0


@pytest.mark.parametrize(
    ("averaging", "module"),
    [("ema", {}), ("swa", {"norm": True}), ("swa", {"norm": True, "optimizer": "sgd"})],
)
def test_all_ranks_end_with_one_average_of_the_weights(run, averaging, module):
    results = run("fit", averaging=averaging, module=module)
    agreed(results)
    for each in results:
        assert all(map(torch.equal, each["parameters"], each["average"]))


def test_a_schedule_free_optimizer_ends_with_the_same_weights_on_all_ranks(run):
    common = {"module": {"optimizer": "schedule-free"}, "max_epochs": 10}
    ours, stock = run("fit", **common), run("fit", stock=True, **common)
    agreed(ours)
    for step in ours[0]["validated"]:
        agreed([each["validated"] for each in ours], step)
    assert ours[0]["val_loss"] < 1.5 * stock[0]["val_loss"]


def test_a_checkpoint_after_the_last_step_costs_the_plan_far_no_steps(run, tmp_path):
    saving = run("fit", options={"plan": "far"}, checkpoints={"dirpath": tmp_path})
    assert difference(agreed(saving), agreed(run("fit", options={"plan": "far"}))) == 0


def test_one_process_logs_the_ratio_and_reports_the_loss(run):
    (result,) = run("fit", ranks=None, accumulate_grad_batches=2)
    ratios = [each["compression_ratio"] for each in result["logs"] if "compression_ratio" in each]
    assert len(ratios) == 14  # The first step is local.
    assert min(ratios) > 10
    assert result["reported"] == pytest.approx(result["losses"])


@pytest.mark.parametrize(
    ("recipe", "arguments"),
    [
        ("delta", {"scaler": True, "module": {"norm": True, "mishaps": {2: "overflow"}}}),
        ("dgc", {"module": {"optimizer": "sgd"}}),
        ("gradient", {}),
    ],
)
def test_resuming_on_durable_shards_gives_the_same_bits_without_a_shared_disk(
    run, start, tmp_path, recipe, arguments
):
    options = on(start(), recipe=recipe, density=0.05, warmup_steps=0, save_on_each_node=True)
    common = {"options": options, "own_disk": tmp_path / "node{rank}", "max_epochs": 2, **arguments}
    whole = run("fit", **common)
    resumed = run("fit", resume=tmp_path / "node{rank}/5.ckpt", **common)
    assert list(resumed[0]["stepped"]) == [6, 7, 8, 9, 10]
    assert difference(agreed(resumed), agreed(whole)) == 0
    assert [each["scale"] for each in resumed] == [each["scale"] for each in whole]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_states_follow_their_checkpoints_and_resume_with_the_embedded_shard(
    run, tmp_path, save_last
):
    checkpoints = {"dirpath": tmp_path, "filename": "{step}", "save_last": save_last}
    first = run("fit", checkpoints=checkpoints)
    owners = sorted(each.name.split(".")[0] for each in tmp_path.glob("*.gradwire"))
    assert owners == ["last"] * (2 if save_last is True else 0) + ["step=15"] * 2
    resumed = run("fit", resume=tmp_path / "last.ckpt", max_epochs=6)
    assert "no gradwire state" not in resumed[0]["warnings"]
    assert min(resumed[0]["stepped"]) == 16
    assert resumed[0]["val_loss"] < first[0]["val_loss"]
    agreed(resumed)


@pytest.mark.parametrize("from_stock", [True, False])
def test_checkpoints_pass_to_and_from_ddp(run, tmp_path, from_stock):
    options = {"density": 1}
    checkpoints = {"dirpath": tmp_path, "filename": "{step}", "save_top_k": -1}
    whole = run("fit", stock=from_stock, options=options, checkpoints=checkpoints)
    resumed = run("fit", stock=not from_stock, options=options, resume=tmp_path / "step=5.ckpt")
    assert difference(agreed(resumed), agreed(whole)) < 1e-5
    assert ("no gradwire state" in resumed[0]["warnings"]) == from_stock


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_overflow_on_one_rank_keeps_the_schedules_together_and_clipping_works(run, optimizer):
    module = {"optimizer": optimizer, "mishaps": {2: "overflow", 5: "overflow"}}
    results = run("fit", module=module, scaler=True, gradient_clip_val=0.05)
    assert [each["scale"] for each in results] == [1024, 256]
    assert results[0]["rates"] == results[1]["rates"]
    assert all(each.isfinite().all() for each in agreed(results).values())
    for before, after in results[0]["norms"]:
        assert before < 10, "the gradient was still scaled"
        assert after == pytest.approx(0.05, rel=1e-3)


def test_a_second_fit_goes_on_from_the_first(run, start):
    shards = start()
    results = run("fit", options=on(shards), runs=2)
    agreed(results)
    assert sum(results[0]["losses"][15:]) < 0.7 * sum(results[0]["losses"][:15])
    assert job_status(shards[0])["state"] == "finished"


def test_the_learning_rate_finder_leaves_no_trace(run, start):
    (plain,) = run("fit", ranks=None)
    (tuned,) = run("fit", ranks=None, options=on(start()), tune=True)
    assert tuned["losses"] == plain["losses"]


def test_a_requeue_signal_to_one_rank_saves_all_after_one_step_and_resumes(run, start, tmp_path):
    common = {"options": on(start()), "slurm": True, "default_root_dir": tmp_path}
    common |= {"accumulate_grad_batches": 2, "max_epochs": 2}
    whole = run("fit", module={"mishaps": {1: "SIGUSR1"}}, **common)
    assert [each["commands"] for each in whole] == [[["scontrol", "requeue", "7"]], []]
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)["global_step"] == 3
    requeued = run("fit", **common)
    assert list(requeued[0]["stepped"]) == [3, 4, 5, 6]
    assert difference(agreed(requeued), agreed(whole)) == 0


@pytest.mark.parametrize(("sent_in", "stopped_at"), [(3, 5), (9, 10)])
def test_sigterm_to_one_rank_stops_all_with_the_job_unfinished(
    run, start, tmp_path, sent_in, stopped_at
):
    shards = start()
    saving = {"dirpath": tmp_path, "filename": "{step}", "save_on_exception": True}
    saving |= {"every_n_epochs": 100, "enable_version_counter": False}
    module = {"mishaps": {sent_in: "SIGTERM"}}
    results = run("fit", options=on(shards), module=module, checkpoints=saving, max_epochs=2)
    assert [each["stopped_at"] for each in results] == [stopped_at] * 2
    assert job_status(shards[0])["state"] == "idle"
    resumed = run("fit", options=on(shards), resume=tmp_path / f"step={stopped_at}.ckpt")
    assert list(resumed[0]["stepped"]) == list(range(stopped_at + 1, 16))
    assert "no gradwire state" not in resumed[0]["warnings"]
    agreed(resumed)


def test_weights_only_goes_for_the_ranks_file_too(run, tmp_path):
    common = {"ranks": None, "module": {"optimizer": "numpy"}}
    run("fit", checkpoints={"dirpath": tmp_path, "filename": "a"}, max_epochs=1, **common)
    (resumed,) = run("fit", resume=tmp_path / "a.ckpt", weights_only=False, max_epochs=2, **common)
    assert min(resumed["stepped"]) == 11


def test_ranks_that_lightning_does_not_see_are_refused(run):
    mpirun = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    (result,) = run("fit", ranks=None, environment=mpirun, raises=True)
    assert "each would train alone" in result["error"]


def test_an_error_leaves_the_job(run, start):
    shards = start()
    # With so long a lease, only leaving lets the other rank go on, to find Gloo broken.
    options = on(shards, lease=3600)
    results = run("fit", options=options, module={"mishaps": {3: "error"}}, raises=True)
    assert "a bad batch" in results[1]["error"]
    assert "error" in results[0]
    assert job_status(shards[0])["state"] == "idle"


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"optimizer": "two", "manual": "wrapped"}, "does not support several optimizers"),
        ({"manual": "raw"}, "stepped behind Lightning's back"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run, module, message):
    assert message in run("fit", ranks=None, module=module, raises=True)[0]["error"]
