"""Where runs are kept, what they take, and what a thousand attempts cost."""

import json
import shutil
from pathlib import Path

import pytest

from baton.runs.attempts import Attempt, History
from tests.support import saved

SHORT = ("experiment=debug", "trainer.max_steps=1", "trainer.sample_tokens=0")
NAME = "debug/trainer.max_steps-1"


def listed(baton, *argv):
    return [summary["run_dir"] for summary in json.loads(baton("status", "--json", *argv).out)]


def test_log_dir_holds_runs_and_submissions_and_commands_find_them(
    baton, workdir, tmp_path_factory, monkeypatch
):
    disk = tmp_path_factory.mktemp("disk")
    result = baton("-m", *SHORT, f"log_dir={disk}")
    assert f"tensorboard --logdir {disk}\n" in result.err
    assert listed(baton) == listed(baton, f"log_dir={disk}") == [f"{disk}/{NAME}"]
    assert not Path("logs").exists()

    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert listed(baton) == []
    with monkeypatch.context() as shell:
        shell.setenv("BATON_LOG_DIR", str(disk))
        assert listed(baton) == [f"{disk}/{NAME}"]
        assert "already finished" in baton(*SHORT).err
    assert baton("resume", disk / NAME, "-m").code == 0
    assert len(list(disk.glob("submissions/*"))) == 2 and not Path("logs").exists()


@pytest.mark.slow
def test_hydras_run_dir_is_run_dir(baton, workdir):
    assert baton("plan", *SHORT, "hydra.run.dir=out/first").code == 0
    assert not Path("out").exists()
    assert baton("-m", *SHORT, "seed=1,2", "hydra.run.dir=out/${seed}").code == 0
    assert saved("out/1") == saved("out/2") == [1]
    assert "out/1 is already finished" in baton(*SHORT, "seed=1", "hydra.run.dir=out/1").err
    assert baton(*SHORT, "hydra.run.dir=out/${hydra.job.name}", "hydra.job.name=mine").code == 0
    assert saved("out/mine") == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("hydra.run.dir=a run_dir=b", "since run_dir=b names"),
        ("hydra.run.dir=out/${now:%H}", "could never resume"),
        ("-m seed=1,2 hydra.run.dir=a", "cannot share it"),
        ("-m hydra.sweep.dir=out", "log_dir="),
        ("-m hydra.sweep.subdir=out", "run_dir="),
        ("-m hydra.job.chdir=true", "will not resume"),
    ],
)
def test_a_folder_of_hydras_that_holds_no_run_is_mentioned(baton, workdir, overrides, named):
    result = baton(*SHORT, *overrides.split())
    assert result.code == 0 and result.err.count(named) == 1
    assert not Path("a").exists() and not list(workdir.glob("out/**/checkpoints"))


@pytest.mark.parametrize("mode", [[], ["-m"]])
def test_a_log_dir_that_cannot_be_made_is_refused(baton, workdir, mode):
    result = baton(*SHORT, *mode, "log_dir=/dev/null/logs")
    assert result.code == 2 and "Cannot write to" in result.err
    assert not [path for path in workdir.iterdir() if path.is_dir()]


def test_resume_prunes_a_finished_run_and_status_shows_the_room(baton, base, reference, workdir):
    shutil.copytree(reference(), "run", symlinks=True)

    def size():
        files = [path for path in Path("run").rglob("*") if not path.is_symlink()]
        (summary,) = json.loads(baton("status", "run", "--json").out)
        assert summary["disk_bytes"] == sum(path.stat().st_size for path in files if path.is_file())
        return summary["disk_bytes"]

    before = size()
    assert baton(*base, "run_dir=run", "checkpoint.keep_last=1").code == 0
    assert saved("run") == [8, 12, 16]
    baton("resume", "run", "checkpoint.keep_last=1", "checkpoint.keep_every_n_steps=8")
    assert saved("run") == [8, 16]
    assert baton("resume", "run", "checkpoint.keep_every_n_steps=null").code == 0
    assert saved("run") == [16] and size() < before / 2
    assert all(link.exists() for link in Path("run").glob("hpc_ckpt_*"))


def test_pruning_starts_no_ranks_and_trusts_no_damaged_checkpoint(baton, reference, workdir):
    shutil.copytree(reference(), "run", symlinks=True)
    far_away = ["checkpoint.keep_last=1", "trainer.num_nodes=2", "trainer.accelerator=cuda"]
    (shard,) = Path("run/checkpoints/step_16/model").glob("*.distcp")
    whole = shard.read_bytes()
    for damaged in (whole[::-1], whole[:9]):
        shard.write_bytes(damaged)
        done = baton("resume", "run", *far_away)
        assert done.code == 2 and "step_16 is damaged" in done.err and saved("run") == [8, 12, 16]
    shard.write_bytes(whole)
    assert baton("resume", "run", *far_away).code == 0 and saved("run") == [16]


def test_a_run_that_was_never_submitted_has_no_launcher_to_repeat(baton, trained_run, workdir):
    done = baton("resume", trained_run, "-m", "hydra/launcher=as_submitted")
    assert done.code == 2 and "no readable record of a submission" in done.err


def test_status_lists_and_reads_a_history_once(baton, workdir, monkeypatch):
    Path("run/attempts").mkdir(parents=True)
    for number in range(1, 51):
        Path(f"run/attempts/{number}.json").write_text(json.dumps(vars(Attempt(number, 0))))
    listings, files = [], History._files
    monkeypatch.setattr(History, "_files", lambda self: listings.append(self) or files(self))
    assert len(baton("status", "run").out.splitlines()) > 50 and len(listings) == 1
