"""A branch repeats its parent, leaves it alone, and is itself an ordinary run."""

import json
import os
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from baton.runs.attempts import History
from tests.branches.watchers import SEQUENCES
from tests.support import (
    ROOT,
    RUN_PY,
    assert_same_run,
    causes,
    column,
    events,
    fault,
    gates,
    losses,
    rewound,
    saved,
    started,
    wait_for,
    weights,
    write_corpus,
)

M, CALLBACKS = "tests.own_code.mine", "lightning.pytorch.callbacks"


def contents(run):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in run.rglob("*") if p.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(("step", "replayed"), [(3, "1 to 3"), (8, None), (10, "9 to 10")])
def test_with_no_overrides_it_repeats_its_parent(parent, branch, step, replayed):
    before = contents(run := parent())
    assert_same_run(branch(run, step), run)
    assert contents(run) == before and "warning" not in branch.said.lower()
    assert f"Replaying steps {replayed}" in branch.said if replayed else "Replay" not in branch.said


def test_the_end_of_a_replay_is_not_the_end_of_training(parent, branch):
    assert [file.name for file in branch(parent(SEQUENCES), 10).glob("ended_*")] == ["ended_16"]


def test_a_checkpoint_is_shared_by_hard_link_or_else_copied(parent, branch, monkeypatch):
    theirs = (run := parent()) / "checkpoints/step_12/state.ckpt"
    assert (branch(run, 12) / theirs.relative_to(run)).samefile(theirs)

    def across_filesystems(*paths):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_filesystems)
    assert not (branch(run, 12, to="far") / theirs.relative_to(run)).samefile(theirs)
    assert_same_run("far", run)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["null", "mine"])
def test_a_checkpoint_callback_leaves_the_parents_files_alone(base, baton, branch, folder):
    saver = f"_target_:{CALLBACKS}.ModelCheckpoint,dirpath:{folder},monitor:val/loss"
    result = baton(*base, f"+callbacks.best={{{saver}}}", "trainer.max_steps=14", "run_dir=p")
    assert result.code == 0, result.err
    before, kept = contents(Path("p")), contents(Path("mine"))
    for step in (12, 14):
        branch("p", step, "trainer.max_steps=20", to=f"at{step}")
        assert contents(Path("p")) == before and contents(Path("mine")).items() >= kept.items()


def test_without_its_averaging_callback_a_run_goes_on_from_the_trained_weights(
    parent, reference, baton, branch
):
    run = parent(f"+callbacks.ema={{_target_:{CALLBACKS}.EMAWeightAveraging,decay:0.9}}")
    assert losses(branch(run, 12, "callbacks=none")) == losses(reference())
    rewound(run, "stopped", 12)
    assert baton("resume", "stopped", "callbacks=none").code == 0
    assert losses("stopped") == losses(reference())


@pytest.mark.slow
def test_a_fine_tune_is_replayed_from_the_very_weights_that_it_began_with(
    base, parent, baton, branch
):
    assert baton(*base, f"init_from={parent()}", "run_dir=tuned").code == 0
    assert baton("resume", "parent", "trainer.max_steps=17").code == 0
    # Release 2 kept no copy of the base, and only noted its checkpoint.
    shutil.copytree("tuned", "old", symlinks=True, ignore=shutil.ignore_patterns("base", "prov*"))
    history = History(Path("old"))
    first_weights = str(Path("parent/checkpoints/step_16").absolute())
    history.write(replace(history.read()[0], first_weights=first_weights))
    assert_same_run(branch("old", 3, to="of_old"), "tuned")
    shutil.rmtree("parent")
    assert_same_run(branch("tuned", 3), "tuned")
    refused = baton("branch", "old", "branch.step=3")
    assert refused.code == 2 and "step_16 is gone" in refused.err
    assert_same_run(branch("old", 9, to="later"), "tuned")


def test_another_parent_of_the_same_name_does_not_resume_the_branch(base, baton, workdir):
    other = f"datamodule.path={write_corpus(workdir, 50)}"
    for folder, data in (("a", []), ("b", [other])):
        assert baton(*base, *data, "trainer.max_steps=2", f"run_dir={folder}/run").code == 0
    changes = ["branch.step=2", "branch.cooldown=1", "log_dir=cooled"]
    assert baton("branch", "a/run", *changes).code == 0
    refused = baton("branch", "b/run", *changes)
    assert refused.code == 2 and "their data differs" in refused.err
    shutil.rmtree("b")
    assert "is not a run" in baton("branch", "b/run", *changes).err


def test_a_parents_folder_may_have_any_name(base, baton, branch):
    assert baton(*base, "trainer.max_steps=2", r"run_dir='my \${run}, é'").code == 0
    assert baton("branch", "my ${run}, é", "branch.step=1").code == 0
    assert_same_run("my ${run}, é__branch.step-1", "my ${run}, é")


def test_a_damaged_checkpoint_is_passed_over(parent, branch):
    state = (run := parent()) / "checkpoints/step_12/state.ckpt"
    state.write_bytes(state.read_bytes()[:-1] + b"!")
    assert_same_run(branch(run, 13), run)
    assert "Replaying steps 9 to 13" in branch.said


@pytest.mark.slow
def test_the_same_command_resumes_it_after_stops_and_the_parents_deletion(
    base, reference, stoppable, branch, workdir
):
    """The parent's stops are repeated, since its callback is: in the replay, at N and after it."""
    stops = fault("backward@2@SIGTERM", "validation@5@SIGUSR1", "backward@6@SIGTERM")
    while stoppable(*base, stops, "run_dir=parent").code:
        pass
    changes = ["branch.skip_batches=3", "optimizer.lr=0.01", "datamodule.batch_size=8"]
    command = ["branch", "parent", "branch.step=5", *changes]
    whole = branch(reference(), 5, *changes)
    assert stoppable(*command).code == 143
    shutil.rmtree("parent")
    assert [stoppable(*command).code for _ in range(3)] == [138, 143, 0]
    (run,) = workdir.glob("parent__branch.step-5__*")
    assert causes(run) == ["SIGTERM", "SIGUSR1", "SIGTERM", "finished"]
    assert_same_run(run, whole)
    assert "already finished" in stoppable(*command).err


def test_a_stop_at_the_branch_point_skips_batches_once(parent, branch, stoppable):
    whole = branch(run := parent(), 8, "branch.skip_batches=2")
    argv = ["branch", run, "branch.step=8", "branch.skip_batches=2", "run_dir=stopped"]
    assert stoppable(*argv, fault("start@0@SIGTERM")).code == 143 and saved("stopped") == [8]
    assert stoppable("resume", "stopped").code == 0
    assert_same_run("stopped", whole)


@pytest.mark.slow
def test_a_running_parent_can_be_branched(base, branch, reference, workdir):
    with started(*RUN_PY, *base, gates(11), "run_dir=parent") as process:
        wait_for((workdir / "parent/.fault_backward_11_gate_0").exists)
        made = branch("parent", 10, "callbacks=none")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert_same_run(made, reference())


@pytest.mark.slow
def test_a_branch_of_a_branch_repeats_it_when_both_ancestors_are_gone(parent, branch):
    changes = ["branch.skip_batches=2", "datamodule.batch_size=6", "branch.cooldown=2"]
    first = branch(run := parent(), 6, *changes, "checkpoint.keep_last=2", to="first")
    shutil.rmtree(run)
    for step in (3, 6, 7, 14):
        assert_same_run(branch(first, step, to=f"at{step}"), first)
        assert "warning" not in branch.said.lower()


@pytest.mark.slow
def test_changes_before_a_parents_own_branch_point_apply_to_the_settings_of_then(parent, branch):
    first = branch(run := parent(), 10, "datamodule.batch_size=6", to="first")
    direct = branch(run, 8, "optimizer.lr=0.01", to="direct")
    assert_same_run(branch(first, 8, "optimizer.lr=0.01"), direct)


@pytest.mark.slow
def test_an_extended_parent_is_replayed_with_the_rates_that_it_had(base, baton, branch):
    assert baton(*base, "trainer.max_steps=7", "run_dir=parent").code == 0
    assert baton("resume", "parent", "trainer.max_steps=12", "checkpoint.keep_last=1").code == 0
    for step in (6, 9):
        assert_same_run(branch("parent", step, to=f"at{step}"), "parent")
        assert "warning" not in branch.said.lower()


@pytest.mark.slow
def test_a_branch_keeps_its_length_when_its_parent_is_extended(parent, stoppable, branch):
    whole = branch(run := parent(), 12, "optimizer.lr=0.01")
    command = ["branch", run, "branch.step=12", "optimizer.lr=0.01", fault("backward@13@SIGTERM")]
    assert stoppable(*command).code == 143
    assert stoppable("resume", run, "trainer.max_steps=18").code == 0
    assert "resuming from step 13" in stoppable(*command).err
    assert_same_run("parent__branch.step-12__optimizer.lr-0.01", whole)


@pytest.mark.slow
@pytest.mark.parametrize("step", [8, 10])
def test_ending_at_the_step_gives_back_its_weights(reference, baton, parent, branch, step):
    keeps_all = reference("checkpoint.keep_every_n_steps=2")
    made = branch(parent(), step, f"trainer.max_steps={step}")
    torch.testing.assert_close(
        weights(made), weights(f"{keeps_all}/checkpoints/step_{step}"), rtol=0, atol=0
    )
    (status,) = json.loads(baton("status", made, "--json").out)
    assert (status["state"], status["step"]) == ("finished", step)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        [f"+callbacks.mine._target_={M}.Meddler", f"model.block={M}.BusyBlock"],
        [f"+model={{_target_:{M}.Net}}", f"+optimizer={{_target_:{M}.OddTypes}}"],
        [f"+model={{_target_:{M}.Whole}}"],
        [f"+datamodule={{_target_:{M}.Data}}"],
    ],
    ids=["callback", "optimizer", "module", "datamodule"],
)
def test_a_users_own_code_is_repeated_too(baton, branch, own):
    argv = ["experiment=debug", "trainer.max_steps=9", "checkpoint.every_n_steps=4"]
    assert baton(*argv, *own, "trainer.sample_tokens=0", "run_dir=parent").code == 0
    assert_same_run(branch("parent", 7), "parent")


@pytest.mark.slow
def test_sharded_ranks_replay_and_go_on_in_one_attempt(parent, branch):
    run = parent("trainer.devices=2")
    assert_same_run(made := branch(run, 10), run)
    assert causes(made) == ["finished"]
    branch(run, 10, "trainer.devices=1", "trainer.max_steps=11", to="alone")
    assert "rounding will differ" in branch.said and "not the parent's bit for bit" in branch.said


def test_a_batch_that_is_not_the_parents_ends_the_replay(parent, baton):
    metrics = (run := parent()) / "metrics.csv"
    metrics.write_text(metrics.read_text().replace(column(run, "batch_digest")[9], "f" * 16))
    result = baton("branch", run, "branch.step=11", "run_dir=branch")
    assert result.code == 1 and "step 10's batch" in result.err
    assert column("branch", "step")[-1] == "9"


def test_a_run_of_release_1_can_be_branched_where_its_data_has_moved(branch):
    fixture = ROOT / "tests" / "fixtures" / "format_1"
    shutil.copytree(fixture / "run", "old", symlinks=True)
    here = [f"datamodule.path={fixture / 'corpus.jsonl'}", "trainer.devices=1"]
    for step in (2, 5):
        made = branch("old", step, *here, "trainer.max_time=null", to=f"at{step}")
        assert column(made, "batch_digest") == column(fixture / "expected", "batch_digest")
        assert losses(made) == pytest.approx(losses(fixture / "expected"), abs=1e-4)
    cooled = branch("old", 5, *here, "trainer.max_time=null", "branch.cooldown=0.6")
    rates = [*map(float, column(cooled, "lr"))]
    assert rates[5:] == pytest.approx([rates[4] * left / 4 for left in (3, 2, 1)])


def test_a_sweep_names_each_branch_and_shows_where_it_came_from(parent, baton, workdir):
    run = parent()
    result = baton("branch", run, "-m", "branch.step=10,16", "branch.cooldown=0.2")
    assert result.code == 0, result.err
    names = [f"parent__branch.step-{step}__branch.cooldown-0.2" for step in (10, 16)]
    assert [column(name, "step")[-1] for name in names] == ["12", "19"]
    assert "branch of parent, after step 16" in baton("status", ".").out
    (status,) = json.loads(baton("status", names[0], "--json").out)
    assert status["branch"] == {"parent": str(run), "step": 10}
    assert baton("export", names[0], "out").code == 0
    assert "| Branch of | parent, after its step 10 |" in Path("out/README.md").read_text()
    tables = [step for tag, step, _ in events(names[0]) if tag == "_hparams_/session_start_info"]
    stored = b"".join(file.read_bytes() for file in Path(names[0]).glob("tensorboard/events.*"))
    assert len(tables) == 1 and b"branch.cooldown" in stored


@pytest.mark.parametrize("override", ["optimizer.lr=0.01", "scheduler=constant"])
def test_a_refusal_to_change_a_run_points_to_the_command(parent, baton, override):
    refused = baton("resume", parent(), override)
    assert refused.code == 2 and override.partition("=")[0] in refused.err
    assert "baton branch" in refused.err


@pytest.mark.parametrize("command", ["resume", "branch"])
@pytest.mark.parametrize("checkpoint", ["checkpoints/step_12", "hpc_ckpt_2.ckpt"])
def test_a_checkpoint_is_refused_with_its_run_and_step(parent, baton, command, checkpoint):
    path = parent() / checkpoint
    step = path.resolve().name.removeprefix("step_")
    refused = baton(command, path)
    assert refused.code == 2 and f"baton branch parent branch.step={step}" in refused.err


def test_a_branch_cannot_begin_where_a_callback_stopped_its_parent(base, baton, workdir):
    assert baton(*base, fault("validated@5@should_stop"), "run_dir=early").code == 0
    refused = baton("branch", "early", "branch.step=5")
    assert refused.code == 2 and "A callback stopped" in refused.err


def test_a_branch_cannot_take_over_another_branchs_folder(parent, baton, branch):
    made = branch(parent(), 12, "optimizer.lr=0.01")
    refused = baton("branch", "parent", "branch.step=8", "branch.cooldown=1", f"run_dir={made}")
    assert refused.code == 2 and "other settings" in refused.err


@pytest.mark.slow
def test_a_submission_says_which_steps_it_prepares_for(parent, baton):
    submit = ["-m", "hydra/launcher=submitit_local", "branch.step=5", "branch.cooldown=0.4"]
    result = baton("branch", parent(), *submit)
    assert result.code == 0, result.err
    said = result.out + result.err
    assert re.findall(r"For the branch's steps up to (\d+):\nPrepared", said) == ["5", "7"]
