"""One job script, submitted again and again, that stages its data to a folder of the job's own."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import assert_same_run, small_run, write_corpus

ONE_STEP = "trainer.max_time=0.0001"
SCRIPTS = Path(sys.executable).parent


@pytest.fixture
def staged(workdir, monkeypatch):
    monkeypatch.setenv("PATH", str(SCRIPTS), prepend=os.pathsep)  # advice depends on the PATH

    def stage(job, documents=40):
        shutil.rmtree(workdir / "scratch", ignore_errors=True)
        (folder := workdir / "scratch" / str(job)).mkdir(parents=True)
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        monkeypatch.setattr("baton.cluster.slurm.client.batch_job_id", lambda: None)
        return small_run(write_corpus(folder, documents))

    return stage


def runs():
    return sorted(Path("logs", "debug").iterdir())


def test_each_job_continues_the_first_ones_run(stoppable, staged, reference):
    first = stoppable(*staged(91001), ONE_STEP)
    [run] = runs()
    assert f"same command again, or: baton resume {run} datamodule.path=NEW_PLACE" in first.err
    argv = staged(91002)
    lost = stoppable("resume", run)
    assert lost.code == 2 and f"baton resume {run} datamodule.path=NEW_PLACE" in lost.err
    assert "resuming from step 1" in stoppable(*argv, ONE_STEP).err
    assert "resuming from step 2" in stoppable(*argv).err
    assert "already finished" in stoppable(*staged(91003)).err
    assert runs() == [run]
    assert_same_run(run, reference())


def test_other_text_or_other_settings_make_another_run(stoppable, staged):
    stoppable(*staged(91001), ONE_STEP)
    stoppable(*staged(91002, documents=41), ONE_STEP)
    stoppable(*staged(91003), "seed=5", ONE_STEP)
    assert len(runs()) == 3


def test_a_run_that_the_user_named_or_set_aside_is_not_continued(stoppable, staged):
    argv = staged(91001)
    stoppable(*argv, ONE_STEP)
    runs()[0].rename(f"{runs()[0]}_before")
    stoppable(*argv, "run_dir=logs/debug/mine", ONE_STEP)
    assert "resuming" not in stoppable(*argv, ONE_STEP).err and len(runs()) == 3


@pytest.mark.parametrize("named", ["run_dir=runs/91001", "init_from=scratch/91001/model"])
def test_the_same_command_is_not_advised_when_it_would_start_again(
    stoppable, staged, reference, named
):
    argv = staged(91001)
    shutil.copytree(reference(), "scratch/91001/model", symlinks=True)
    stopped = stoppable(*argv, named, ONE_STEP)
    assert stopped.code == 75 and "same command" not in stopped.err
    _, advice = stopped.err.split("To continue, run: baton ")
    place = staged(91002)[2].removeprefix("datamodule.path=")
    assert "resuming from step 1" in stoppable(*advice.replace("NEW_PLACE", place).split()).err


def test_the_advice_says_where_baton_is_when_its_environment_is_inactive(
    stoppable, staged, monkeypatch
):
    argv = staged(91001)
    monkeypatch.setenv("PATH", "")
    program, command = stoppable(*argv, ONE_STEP).err.split("again, or: ")[1].split()[:2]
    assert Path(program).samefile(SCRIPTS / "baton") and command == "resume"
