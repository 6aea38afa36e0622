"""gradwire.huggingface beside the stock Trainer, on a tiny GPT-2."""

import subprocess
import sys

import pytest
from safetensors.torch import load_file

from forked_ranks import agreed, difference, forked_ranks
from support import job_status, on
from tools.processes import output_of

SAVING = {"save_strategy": "steps", "save_steps": 5}
# Adam magnifies the rounding in gradients that are all but zero.
COMPARABLE = {"adam_epsilon": 1e-4}


@pytest.fixture(scope="module")
def run():
    with forked_ranks("huggingface_runs") as runner:
        yield runner


@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 3, "weight_decay": 0.1, "own_seed": True, "runs": 2},
        {"sgd": True, "average_tokens_across_devices": False, "clamp": 0.03},
        {"optim": "schedule_free_adamw", "eval_strategy": "steps", "eval_steps": 5},
    ],
    ids=["adamw-accumulating-twice", "own-sgd-clamped", "schedule-free"],
)
def test_with_nothing_compressed_it_is_the_stock_trainer(run, arguments):
    stock = run("train", stock=True, **COMPARABLE, **arguments)
    ours = run("train", options={"density": 1}, **COMPARABLE, **arguments)
    assert stock[0]["wrapper"] == "DistributedDataParallel"
    assert ours[0]["wrapper"] == "GPT2LMHeadModel"
    assert difference(agreed(ours), agreed(stock)) < 1e-5
    assert ours[0]["losses"] == pytest.approx(stock[0]["losses"], abs=1e-5)
    assert ours[0]["rates"] == stock[0]["rates"]
    assert "lr_scheduler.step()" not in ours[0]["warnings"]


def test_a_schedule_free_optimizer_is_evaluated_and_saved_alike_on_all_ranks(run, tmp_path):
    evaluating = {"optim": "schedule_free_adamw", "eval_strategy": "steps", "eval_steps": 5}
    results = run("train", folder=tmp_path, **SAVING, **evaluating, clamp=0.03)
    shared = agreed([each["evaluated"] for each in results], 10)
    saved = load_file(tmp_path / "checkpoint-10/model.safetensors")
    assert difference(saved, {name: shared[name] for name in saved}) < 1e-6
    first, *_, last = (each["eval_loss"] for each in results[0]["history"] if "eval_loss" in each)
    assert last < first
    agreed(results)


def test_a_compiled_model_stays_compiled_and_out_of_ddp(run):
    results = run("train", torch_compile_backend="eager", max_steps=2)
    assert results[0]["wrapper"] == "OptimizedModule"
    assert results[0]["history"][-1]["compression_ratio"] > 0
    agreed(results)


def test_evaluation_checkpoints_and_the_best_model_are_the_shared_weights(run, tmp_path):
    evaluating = {"eval_strategy": "steps", "eval_steps": 5, "load_best_model_at_end": True}
    # The worst counts as the best, so that it is not the last.
    results = run("train", folder=tmp_path, **SAVING, **evaluating, greater_is_better=True)
    assert difference(results[0]["stepped"][5], results[0]["evaluated"][5]) == 0
    shared = agreed([each["evaluated"] for each in results], 5)
    saved = load_file(tmp_path / "checkpoint-5/model.safetensors")
    assert difference(saved, {name: shared[name] for name in saved}) == 0
    assert results[0]["best"] == 5
    assert difference(agreed(results), shared) == 0


def test_a_checkpoint_after_the_last_step_costs_the_plan_far_no_steps(run, tmp_path):
    saving = run("train", options={"plan": "far"}, folder=tmp_path, save_strategy="steps")
    assert difference(agreed(saving), agreed(run("train", options={"plan": "far"}))) == 0


def test_one_process_logs_the_ratio_and_reports_the_loss(run):
    (result,) = run("train", ranks=None, gradient_accumulation_steps=2, max_steps=3, bf16=True)
    first, *later = result["history"]
    assert "compression_ratio" not in first
    assert [each["compression_ratio"] > 10 for each in later] == [True] * 3
    pairs = zip(result["reported"][::2], result["reported"][1::2], strict=True)
    assert [sum(pair) / 2 for pair in pairs] == pytest.approx(result["losses"])


@pytest.mark.parametrize(
    "arguments",
    [{"overflow_at": [2]}, {"sgd": True}, {"recipe": "gradient"}],
    ids=["delta-scaler", "dgc", "gradient"],
)
def test_resuming_on_durable_shards_gives_the_same_bits_without_a_shared_disk(
    run, start, tmp_path, arguments
):
    arguments = {**arguments, **SAVING, "save_on_each_node": True, "max_steps": 9}
    options = on(start(), recipe=arguments.pop("recipe", None), density=0.05, warmup_steps=0)
    folder = tmp_path / "node{rank}"
    whole = run("train", options=options, folder=folder, **arguments)
    resumed = run("train", options=options, resume=folder / "checkpoint-5", **arguments)
    assert list(resumed[0]["stepped"]) == [6, 7, 8, 9]
    assert difference(agreed(resumed), agreed(whole)) == 0
    assert [each["scale"] for each in resumed] == [each["scale"] for each in whole]


def test_resuming_with_the_embedded_shard_and_with_states_missing(run, tmp_path):
    whole = run("train", folder=tmp_path, **SAVING)
    checkpoint = tmp_path / "checkpoint-5"
    resumed = run("train", resume=checkpoint)
    agreed(resumed)
    # Step 6 starts from the saved state. The shard's residual, which is lost, only counts later.
    assert resumed[0]["losses"][:6] == whole[0]["losses"][:6]
    assert resumed[0]["losses"] == pytest.approx(whole[0]["losses"], rel=0.05)
    assert "no gradwire state" not in resumed[0]["warnings"]

    (alone,) = run("train", ranks=None, resume=checkpoint)
    assert "no gradwire state for a run of 1" in alone["warnings"]
    assert alone["rates"] == resumed[0]["rates"]

    (checkpoint / "rank1-of-2.gradwire").unlink()
    for each in run("train", resume=checkpoint, raises=True):
        assert "lacks the gradwire state of ranks [1]" in each["error"]


@pytest.mark.parametrize("from_stock", [True, False])
def test_checkpoints_pass_to_and_from_the_stock_trainer(run, tmp_path, from_stock):
    common = {"options": {"density": 1}, **COMPARABLE}
    whole = run("train", stock=from_stock, folder=tmp_path, **SAVING, **common)
    resumed = run("train", stock=not from_stock, resume=tmp_path / "checkpoint-5", **common)
    assert difference(agreed(resumed), agreed(whole)) < 1e-5


def test_old_states_are_deleted_from_every_disk(run, tmp_path):
    run("train", folder=tmp_path / "node{rank}", **SAVING, save_total_limit=1)
    assert sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*.gradwire")) == [
        "node0/checkpoint-12/rank0-of-2.gradwire",
        "node1/checkpoint-12/rank1-of-2.gradwire",
    ]


def test_overflow_on_one_rank_keeps_the_schedules_together(run):
    results = run("train", overflow_at=[2, 5])  # A local step, and one that exchanges.
    assert [each["scale"] for each in results] == [1024, 256]
    assert results[0]["rates"] == results[1]["rates"]
    assert results[0]["rates"][-1] == 0
    assert all(each.isfinite().all() for each in agreed(results).values())


def test_a_second_train_goes_on_from_the_first(run, start):
    shards = start()
    results = run("train", options=on(shards), runs=2)
    agreed(results)
    assert results[0]["optimizer"] == "torch.optim.adamw"
    assert sum(results[0]["reported"][12:]) < 0.9 * sum(results[0]["reported"][:12])
    assert job_status(shards[0])["state"] == "finished"


def test_an_error_leaves_the_job_which_a_fresh_start_then_refuses(run, start):
    shards = start()
    # With so long a lease, only leaving lets the other rank go on, to find Gloo broken.
    options = on(shards, lease=3600)
    results = run("train", options=options, fail=(1, 5), raises=True)
    assert "a bad batch" in results[1]["error"]
    assert "error" in results[0]
    assert job_status(shards[0])["state"] == "idle"
    for each in run("train", options=options, raises=True):
        assert "the job on the shards is at step" in each["error"]


@pytest.mark.parametrize("handler", [{}, {"enable_jit_checkpoint": True}], ids=["own", "jit"])
def test_sigterm_to_one_rank_leaves_the_job_unfinished(run, start, tmp_path, handler):
    shards = start()
    common = {"options": on(shards), "folder": tmp_path, "max_steps": 8}
    stopped = run("train", preempt=True, **handler, **common)
    assert [max(each["stepped"]) for each in stopped] == [5, 5]
    agreed(stopped)
    assert job_status(shards[0])["state"] == "idle"
    resumed = run("train", resume=tmp_path / "checkpoint-5", **handler, **common)
    assert list(resumed[0]["stepped"]) == [6, 7, 8]
    assert job_status(shards[0])["state"] == "finished"


def test_the_mixin_gives_seq2seq_trainer_the_same(run):
    results = run("translate")
    agreed(results)
    before, after = results[0]["losses"]
    assert after < before
    assert results[0]["generated"] == 16
    assert results[0]["metrics"]["compression_ratio"] > 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"override": {"fsdp": True}}, "does not support FSDP"),
        ({"override": {"deepspeed": "zero.json"}}, "does not support DeepSpeed"),
        ({"optim": "adalomo"}, "does not support optim='adalomo'"),
        ({"auto_find_batch_size": True, "ranks": 2}, "does not support auto_find_batch_size"),
        ({"environment": {"WORLD_SIZE": "2"}}, "each would train alone"),
        ({"environment": {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}}, "each would train alone"),
        ({"options": {"densty": 0.1}}, "Did you mean 'density'?"),
        ({"options": {"rank": 0}}, "rank comes from the framework"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run, keywords, message):
    assert message in run("construct", **{"ranks": None, **keywords}, raises=True)[0]["error"]


def test_the_mixin_must_come_first(run):
    assert "must come before Trainer" in run("mix_in_last", None, raises=True)[0]["error"]


def test_the_frameworks_are_optional():
    script = """
import importlib, sys
import gradwire
assert not {"transformers", "accelerate", "lightning"} & set(sys.modules)
sys.modules.update(accelerate=None, lightning=None)
for extra in ("huggingface", "lightning"):
    try:
        importlib.import_module(f"gradwire.{extra}")
    except ModuleNotFoundError as error:
        print(error)
"""
    output = output_of(sys.executable, "-c", script, stderr=subprocess.STDOUT)
    assert "gradwire[huggingface]" in output
    assert "gradwire[lightning]" in output
