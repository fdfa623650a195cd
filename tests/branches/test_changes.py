"""What a branch's overrides do from step N on, each against a run that was set up that way."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from baton import api
from baton.branches.data_transition import carry_over
from baton.config.schema import DataConfig
from baton.data.corpus.blocks import BEGINS
from baton.data.inspect.documents import documents
from baton.data.sampling.packing import pack_carry, unpack_carry
from tests.branches.watchers import SEQUENCES, sequences, texts
from tests.data.chats import chat_run
from tests.evals.examples import parquet
from tests.hub_stand_in import HubStandIn
from tests.support import assert_same_run, column, saved, weights

M, CONSTANT = "tests.own_code.mine", "scheduler=constant"
STEP_LR = "+scheduler={_target_:torch.optim.lr_scheduler.StepLR,step_size:3,gamma:0.5}"
Z_LOSS = "+loss={_target_:examples.z_loss.z_loss,weight:0.1}"


def rates(run):
    return [float(rate) for rate in column(run, "lr")]


def write_lines(name, letter, count=60):
    lines = (json.dumps({"text": f"{letter * 20} {n}"}) + "\n" for n in range(count))
    Path(name).write_text("".join(lines))
    return name


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["optimizer=adamw", "optimizer=muon", "recipe=fast"])
def test_a_cooldown_is_the_run_that_was_planned_to_end_there(parent, reference, branch, optimizer):
    made = branch(parent(CONSTANT, optimizer), 9, "branch.cooldown=0.33")
    planned = ["scheduler=wsd", "scheduler.decay_fraction=0.25", "trainer.max_steps=12"]
    assert_same_run(made, reference(*planned, optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [(), (STEP_LR,)], ids=["cosine", "own"])
def test_a_cooldown_begins_at_the_rate_that_was_reached(parent, branch, schedule):
    run = parent(*schedule)
    reached, made = rates(run)[9], branch(run, 10, "branch.cooldown=0.4")
    assert rates(made) == pytest.approx(rates(run)[:10] + [reached * n / 5 for n in (4, 3, 2, 1)])
    assert "Next:" in branch.said and "trainer.max_steps=28" not in branch.said  # it would undo it


def test_another_rate_scales_what_is_left_of_a_cooldown(parent, branch):
    cooled = branch(parent(), 10, "branch.cooldown=0.6", to="cooled")
    made = branch(cooled, 12, "optimizer.lr=0.001")
    assert rates(made)[12:] == pytest.approx([rate / 3 for rate in rates(cooled)[12:]])


def test_a_recipes_rates_follow_a_new_batch(parent, branch):
    made = branch(parent(CONSTANT, "recipe=fast"), 10, "datamodule.batch_size=24")
    before, after = (math.sqrt(tokens / (tokens + 8192)) for tokens in (12 * 32, 24 * 32))
    assert rates(made)[10:] == pytest.approx([rates(made)[9] * after / before] * 6)


@pytest.mark.slow
def test_the_optimizers_settings_change_and_its_moments_stay(parent, reference, branch):
    values = {"lr": 0.02, "weight_decay": 0.5, "betas": "[0.5,0.6]", "eps": 0.001}
    made = branch(parent(CONSTANT), 10, *(f"optimizer.{k}={v}" for k, v in values.items()))
    listed = ",".join(f"{key}:{value}" for key, value in values.items())
    by_hand = f"+callbacks.it={{_target_:tests.branches.watchers.Retune,step:10,{listed}}}"
    assert_same_run(made, reference(CONSTANT, by_hand))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        ((), ["optimizer.lr=0.01"], ["optimizer.lr=0.01"]),
        (
            (),
            ["scheduler=linear", "trainer.max_steps=13"],
            ["scheduler=linear", "trainer.max_steps=13"],
        ),
        ((), [STEP_LR], [STEP_LR]),
        (
            (STEP_LR,),
            ["scheduler.gamma=0.9", "optimizer.lr=0.01"],
            [STEP_LR, "scheduler.gamma=0.9", "optimizer.lr=0.01"],
        ),
        ((STEP_LR,), [CONSTANT, "scheduler.warmup_steps=5"], [CONSTANT]),
    ],
)
def test_the_rate_follows_the_new_schedule_as_if_from_the_start(
    parent, reference, branch, before, changes, after
):
    made = branch(run := parent(*before), 8, *changes)
    assert rates(made) == rates(run)[:8] + rates(reference(*after))[8:] != rates(run)


@pytest.mark.parametrize("count", [1, 5])
def test_skipped_batches_are_the_parents_next_ones(parent, branch, count):
    made = branch(run := parent(), 6, f"branch.skip_batches={count}", "trainer.max_steps=11")
    digests = column(run, "batch_digest")
    assert column(made, "batch_digest") == digests[:6] + digests[6 + count : 11 + count]
    assert column(made, "tokens") == column(run, "tokens")[:11]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "size"), [(6, 1), (7, 1), (5, 30), (6, 30), (8, 5)])
def test_another_batch_size_goes_on_with_the_next_sequence_and_counts_its_epochs(
    parent, branch, step, size
):
    run = parent(SEQUENCES, CONSTANT, "trainer.max_steps=null", "trainer.max_epochs=2")
    quiet = ["trainer.log_every_n_steps=1", "checkpoint.every_n_steps=1000"]
    made = branch(run, step, f"datamodule.batch_size={size}", *quiet)
    ends = [int(column(each, "step")[-1]) for each in (made, run)]
    ours, theirs = sequences(made, step + 1, ends[0]), sequences(run, step + 1, ends[1])
    shared = min(len(ours), len(theirs))
    assert ours[:shared] == theirs[:shared] and abs(len(ours) - len(theirs)) < max(size, 12)
    assert int(column(made, "tokens")[-1]) == 32 * (12 * step + len(ours))


@pytest.mark.slow
def test_a_users_module_counts_the_tokens_of_both_batch_sizes(baton, stoppable, branch):
    argv = ["experiment=debug", f"+model={{_target_:{M}.Whole}}", "trainer.max_steps=4"]
    assert baton(*argv, "run_dir=parent").code == 0
    made = branch("parent", 2, "datamodule.batch_size=2")
    assert baton("resume", made, "trainer.max_steps=5").code == 0
    assert [int(n) // 64 for n in column(made, "tokens")] == [12, 24, 26, 28, 30]
    refused = baton("branch", "parent", "branch.step=2", "branch.cooldown=1")
    assert refused.code == 2 and "branch.cooldown cannot apply" in refused.err


def test_other_data_is_read_from_its_start(base, parent, baton, branch):
    other = f"datamodule.path={write_lines('other.jsonl', 'z')}"
    made = branch(parent(), 10, other)
    assert "is new to this run" in branch.said
    assert baton(*base, other, "trainer.max_steps=6", "run_dir=fresh").code == 0
    assert column(made, "batch_digest")[10:] == column("fresh", "batch_digest")


def test_the_old_corpus_is_needed_only_for_a_replay(base, baton, branch):
    old, other = write_lines("old.jsonl", "y"), f"datamodule.path={write_lines('new.jsonl', 'z')}"
    assert baton(*base, f"datamodule.path={old}", "run_dir=parent").code == 0
    Path(old).unlink()
    branch("parent", 12, other, SEQUENCES)
    assert all("zzz" in text for text in texts("branch", 13, 16))
    refused = baton("branch", "parent", "branch.step=10", other)
    assert refused.code == 2 and "old.jsonl. If they have moved: add" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize("before", [(), ("datamodule.mask_documents=true",)])
def test_masks_go_on_or_off_over_the_same_sequences(parent, branch, before):
    run = parent(*before)
    made = branch(run, 8, f"datamodule.mask_documents={not before}")
    assert column(made, "batch_digest") == column(run, "batch_digest")
    assert column(made, "train/loss")[8] != column(run, "train/loss")[8]


def test_a_documents_mark_does_not_become_part_of_an_id_when_masks_go_off():
    masked, pin = DataConfig(mask_documents=True), {"version": 2, "local": {}}
    place = {"epoch": 0, "carry": pack_carry(np.array([70_000, 5 | BEGINS]))}
    moved = carry_over(masked, pin, DataConfig(), pin, place, step=3)
    assert unpack_carry(moved["carry"]).tolist() == [70_000, 5]


def test_scoring_less_leaves_the_held_out_text_held_out(parent, branch):
    made = branch(run := parent(), 8, "datamodule.val_tokens=8", "datamodule.test_split=null")
    assert column(made, "batch_digest") == column(run, "batch_digest")


@pytest.mark.slow
def test_a_grandparents_held_out_text_stays_held_out(base, parent, branch):
    def held_out(run):
        module = api.load_datamodule(run)
        return set(documents(module.config, module.tokenizer, module.pin, "validation"))

    Path("both").mkdir()
    shutil.copy(base[2].partition("=")[2], "both/copy.jsonl")
    write_lines("both/more.jsonl", "y")
    other = f"datamodule.path={write_lines('other.jsonl', 'z')}"
    between = branch(run := parent(), 12, other, "trainer.max_steps=13", to="between")
    made = branch(between, 13, "datamodule.path=both", "trainer.max_steps=28", SEQUENCES)
    assert held_out(run) < held_out(made)
    trained = "\n".join(texts(made, 14, 28))
    assert "Entry" in trained and not any(text[:9] in trained for text in held_out(run))


def test_the_best_loss_begins_anew_on_other_validation_text(parent, branch):
    other = f"datamodule.path={write_lines('other.jsonl', 'z')}"
    keeping = ["checkpoint.keep_best=true", "checkpoint.keep_last=1", "optimizer.lr=0"]
    made = branch(run := parent(), 16, other, *keeping, "trainer.max_steps=21")
    assert float(column(made, "val/loss")[19]) > float(column(run, "val/loss")[15])
    assert saved(made) == [20, 21]


def test_a_longer_context_begins_with_the_next_window(parent, branch):
    made = branch(parent(), 8, "datamodule.seq_len=48", SEQUENCES, "trainer.max_steps=10")
    assert {len(row) for row in sequences(made, 9, 10)} == {49}
    assert column(made, "epoch")[7:] == ["1", "1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "phases"),
    [
        (5, "{from_step:6,weights:{web:3,code:9}},{from_step:9,weights:{web:1,code:9}}"),
        (11, "{from_step:9,weights:{web:1,code:3}},{from_step:12,weights:{web:1,code:9}}"),
    ],
)
def test_new_weights_are_a_phase_that_begins_after_the_step(mixed, branch, step, phases):
    made = branch(mixed(), step, "datamodule.mixture.code.weight=9")
    planned = mixed(f"datamodule.phases=[{phases}]")
    assert_same_run(made, planned)
    assert column(made, "tokens/code") == column(planned, "tokens/code")


@pytest.mark.slow
def test_a_weight_applies_though_another_source_is_removed(mixed, branch):
    weight = "datamodule.mixture.code.weight=50"
    made = branch(run := mixed(), 10, weight, "~datamodule.mixture.probe")
    assert_same_run(made, branch(run, 10, weight, to="with_probe"))
    assert int(column(made, "tokens/code")[-1]) > int(column(run, "tokens/code")[-1])


@pytest.mark.slow
def test_a_mixture_skips_batches_and_keeps_its_counts(mixed, branch):
    made = branch(run := mixed(), 10, "branch.skip_batches=2", "trainer.max_steps=14")
    assert column(made, "batch_digest")[10:] == column(run, "batch_digest")[12:]
    totals = zip(*(column(made, f"tokens{key}") for key in ("", "/web", "/code")), strict=True)
    assert all(int(total) == int(web) + int(code) for total, web, code in totals)


def test_a_source_can_join_a_mixture(mixed, branch):
    source = f"{{source:files,path:{write_lines('new.jsonl', 'z')},weight:4}}"
    made = branch(run := mixed(SEQUENCES), 12, f"+datamodule.mixture.new={source}")
    ours, theirs = (texts(each, 13, 16) for each in (made, run))
    assert sum("zzz" in text for text in ours) == 24
    web = [[text for text in each if not {*text} & {*"z="}] for each in (ours, theirs)]
    assert web[0] == web[1][: len(web[0])] != [] and column(made, "val/loss/new")[-1]


@pytest.mark.slow
def test_a_corpus_keeps_its_place_when_it_becomes_a_source(base, parent, branch):
    sources = {"old": base[2].partition("=")[2], "new": write_lines("new.jsonl", "z")}
    added = [f"+datamodule.mixture.{k}={{source:files,path:{v}}}" for k, v in sources.items()]
    made = branch(run := parent(SEQUENCES), 8, "datamodule=mixture", *added)
    assert [text for text in texts(made, 9, 16) if "zzz" not in text] == texts(run, 9, 12)
    back = branch(made, 12, "datamodule=files", base[2], "trainer.max_steps=14", to="back")
    assert texts(back, 13, 14) == texts(run, 11, 12)


def test_a_run_on_text_can_go_on_with_conversations(parent, baton, branch, workdir):
    made = branch(parent(), 12, *chat_run(workdir)[1:4], "datamodule.seq_len=256")
    assert baton("generate", made, "--chat", "--prompt", "Hi", "--max_tokens", "2").code == 0
    assert_same_run(branch(made, 13, to="again"), made)


@pytest.mark.slow
def test_the_hubs_revision_is_the_parents_though_the_dataset_has_changed(
    base, baton, branch, workdir, monkeypatch
):
    monkeypatch.setenv("BATON_CACHE", str(workdir / "cache"))
    rows = [{"text": f"Row {n} says {n * n}."} for n in range(300)]
    with HubStandIn() as hub:
        hub.publish("acme/rows", {"train.parquet": parquet(rows)})
        hub.redirect(monkeypatch, workdir)
        data = ["datamodule=huggingface", "datamodule.path=acme/rows"]
        assert baton(base[0], *data, *base[3:], "run_dir=parent").code == 0
        hub.publish("acme/rows", {"train.parquet": parquet(rows[::-1])})
        made = branch("parent", 3, "optimizer.lr=0.01")
    assert column(made, "batch_digest") == column("parent", "batch_digest")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [Z_LOSS, "model.dropout=0", "trainer.precision=bf16-mixed", "trainer.gradient_clip_val=0.001"],
)
def test_the_rest_of_a_step_can_change(parent, branch, change):
    made = branch(run := parent(), 14, change)
    ours, theirs = (column(each, "train/loss") for each in (made, run))
    assert ours[:14] == theirs[:14] and ours[15] != theirs[15]
    # Clipping acts on the update, and so shows a step later.
    assert (ours[14] == theirs[14]) == ("clip" in change)
    assert not torch.equal(weights(made)["norm.weight"], weights(run)["norm.weight"])


def test_a_changed_plateau_scheduler_goes_on_from_the_rate_that_was_reached(parent, branch):
    plateau = "_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0.5"
    run = parent(f"+scheduler={{{plateau},factor:0.8}}")
    reached, made = rates(run)[8], branch(run, 8, "scheduler.factor=0.9")
    assert reached < rates(run)[0] / 2
    assert rates(made)[8:12] == pytest.approx([reached * 0.9**n for n in (0, 0, 1, 2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["branch.step=8", "model.dim=64"], "model.dim: 32 -> 64"),
        (["branch.step=8", "model=gpt_1m"], "model="),
        (["branch.step=8", "optimizer=muon"], "optimizer.name: adamw -> muon"),
        (["branch.step=8", "+loss._target_=tests.branches.watchers.Scaled"], "has buffers"),
        (["branch.step=8", "optimizer.head_lr=0.1"], "groups of parameters"),
        (["branch.step=8", "recipe=fast"], "cannot change recipe="),
        (["branch.step=8", "seed=1"], "seed: 0 -> 1"),
        (["branch.step=8", "datamodule.tokenizer=other"], "datamodule.tokenizer"),
        (["branch.step=8", f"+datamodule={{_target_:{M}.Data}}"], "datamodule"),
        (["branch.step=8", "branch.cooldown=0.2", "trainer.max_steps=30"], "trainer.max_steps"),
        (["branch.step=8", "branch.cooldown=0"], "branch.cooldown=0"),
        (["branch.step=8", "branch.skip_batches=-1"], "branch.skip_batches=-1"),
        (["branch.step=8", "trainer.max_steps=7"], "comes before branch.step=8"),
        (["branch.step=14", "trainer.max_epochs=1"], "trainer.max_epochs=1 ends before"),
        (["branch.step=10", "datamodule.path=missing.jsonl"], "missing.jsonl"),
        (["branch.step=8", "run_dir=parent"], "holds a run with other settings"),
        (["branch.step=8", "run_dir=parent/checkpoints/step_8"], "inside its parent"),
        (["branch.step=16", "optimizer.lr=0.1"], "no step of its own"),
        (["branch.step=17"], "has made only 16 steps"),
        (["branch.step=0"], "branch.step=0"),
        (["branch.stpe=3"], "branch.step"),
        ([], "which has made 16"),
    ],
)
def test_what_cannot_apply_is_refused_by_name_and_leaves_nothing(parent, baton, argv, words):
    result = baton("branch", run := parent(), *argv)
    assert result.code == 2 and words in result.err and "Replaying" not in result.err
    assert [path.name for path in run.parent.glob("parent*")] == ["parent"]


def test_the_branch_keys_need_the_command(baton, workdir):
    assert "`baton branch RUN" in baton("experiment=debug", "branch.step=3").err
    assert "is not a run" in baton("branch", "nowhere", "branch.step=3").err
