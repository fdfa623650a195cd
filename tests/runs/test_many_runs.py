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


def test_hydras_run_dir_is_run_dir(baton, workdir):
    assert baton("plan", *SHORT, "hydra.run.dir=out/first").code == 0
    assert not Path("out").exists()
    assert baton("-m", *SHORT, "seed=1,2", "hydra.run.dir=out/${seed}").code == 0
    assert saved("out/1") == saved("out/2") == [1]
    assert "out/1 is already finished" in baton(*SHORT, "seed=1", "hydra.run.dir=out/1").err


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("hydra.run.dir=a run_dir=b", "Give one"),
        ("hydra.run.dir=out/${now:%H}", "could never resume"),
        ("-m hydra.sweep.dir=out", "log_dir="),
        ("-m hydra.sweep.subdir=out", "run_dir="),
        ("-m hydra.job.chdir=true", "chdir"),
        ("-m log_dir=/dev/null/logs", "Cannot write to /dev/null"),
        ("log_dir=/dev/null/logs", "Cannot write to"),
    ],
)
def test_a_folder_that_cannot_be_honoured_is_refused(baton, workdir, overrides, named):
    result = baton(*SHORT, *overrides.split())
    assert result.code == 2 and named in result.err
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


def test_status_lists_and_reads_a_history_once(baton, workdir, monkeypatch):
    Path("run/attempts").mkdir(parents=True)
    for number in range(1, 51):
        Path(f"run/attempts/{number}.json").write_text(json.dumps(vars(Attempt(number, 0))))
    listings, files = [], History._files
    monkeypatch.setattr(History, "_files", lambda self: listings.append(self) or files(self))
    assert len(baton("status", "run").out.splitlines()) > 50 and len(listings) == 1
