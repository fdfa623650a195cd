"""A user's own script, and a user's own classes, requeued by a real SLURM."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from baton.runs.attempts import History
from tests.slurm.cluster import spelt_out
from tests.support import ROOT, RUN_PY, assert_same_run, fault, rows

pytestmark = pytest.mark.slurm

NOTIFY = """
import lightning, os
class Notify(lightning.Callback):
    def __init__(self, to):
        open("received", "w").write(" ".join([to, os.environ["A_TOKEN"], os.environ["B"]]))
"""


def last_weights(run):
    return torch.load(Path(run, "checkpoints/latest/state.ckpt"))["state_dict"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_lightning_project_comes_back_after_a_warning_and_a_preemption(cluster, workdir, nodes):
    Path("examples").symlink_to(ROOT / "examples")
    submit = ["sbatch", "--parsable", f"--nodes={nodes}", "examples/classifier.sbatch"]
    assert cluster.final_state(cluster.ask(*submit, "logs/whole")) == "COMPLETED"
    job = cluster.ask(*submit, "logs/run")
    cluster.until(job, lambda: rows("logs/run"))
    cluster.ask("scancel", "--signal=USR1", job)
    cluster.until(
        job,
        lambda: [a for a in History(Path("logs/run")).read()[1:] if a.saved_step > a.start_step],
    )
    cluster.preempt()
    assert cluster.final_state(job) == "COMPLETED", Path(f"slurm-{job}.out").read_text()

    (summary,) = json.loads(cluster.ask(*RUN_PY, "status", "logs/run", "--json"))
    assert [each["cause"] for each in summary["history"]] == ["SIGUSR1", "SIGTERM", "finished"]
    assert (summary["job_id"], summary["steps_redone"]) == (job, 0)
    torch.testing.assert_close(last_weights("logs/run"), last_weights("logs/whole"), rtol=0, atol=0)
    assert rows("logs/run") == rows("logs/whole")


def test_a_job_runs_the_users_classes_as_they_were_submitted(cluster, base, workdir, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    source = (ROOT / "examples/changed_mlp.py").read_text()
    Path("frozen_mlp.py").write_text(source)
    argv = [*base, "model.mlp=frozen_mlp.SquaredReLU"]
    cluster.ask(*RUN_PY, *argv, "run_dir=whole")
    (job,) = cluster.submit(*argv, "run_dir=run", fault("backward@3@gate"))
    cluster.until(job, Path("run/.fault_backward_3_gate_0").exists)
    Path("frozen_mlp.py").write_text(source.replace(".square()", ""))
    cluster.ask("scancel", "--signal=USR1", job)
    assert cluster.final_state(job) == "COMPLETED" and cluster.restarts(job) == 1
    assert_same_run("run", "whole")
    assert not History(Path("run")).read()[-1].changes


def test_a_users_own_job_script_is_requeued_on_the_stored_code(cluster, base, workdir, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    source = (ROOT / "examples/changed_mlp.py").read_text()
    Path("requeued_mlp.py").write_text(source)
    argv = [*base, "model.mlp=requeued_mlp.SquaredReLU"]
    cluster.ask(*RUN_PY, *argv, "run_dir=whole")
    Path("job.sh").write_text('#!/bin/sh\nsrun "$@"\n')
    job = cluster.ask("sbatch", "--parsable", "job.sh", *RUN_PY, *argv, fault("backward@3@gate"))
    cluster.until(job, lambda: list(Path("logs").glob("*/*/.fault_backward_3_gate_0")))
    Path("requeued_mlp.py").write_text("raise SystemExit('the edited module ran')")
    cluster.ask("scancel", "--signal=USR1", job)
    assert cluster.final_state(job) == "COMPLETED" and cluster.restarts(job) == 1
    (run,) = Path("logs/debug").iterdir()
    assert_same_run(run, "whole")


def test_a_queued_job_gets_its_base_and_its_secrets_and_stores_no_secret(cluster, base, reference):
    shutil.copytree(reference(), "source", symlinks=True)
    Path("notify.py").write_text(NOTIFY)
    argv = [*base, "init_from=source", "trainer.max_steps=2", "run_dir=run"]
    argv += ["+callbacks.n._target_=notify.Notify", "+callbacks.n.to=${oc.env:WHERE}"]
    argv += spelt_out("A.export=NONE A.hold=true")
    argv.append("hydra.launcher.setup=['export A_TOKEN=MADEUP222 B=${oc.env:MY_TOKEN}']")
    (job,) = cluster.submit(*argv, WHERE="MADEUP111", MY_TOKEN="MADEUP333")
    shutil.rmtree("source")
    assert "MADEUP" not in cluster.ask("scontrol", "write", "batch_script", job, "-")
    cluster.ask("scontrol", "release", job)
    assert cluster.final_state(job) == "COMPLETED"
    files = filter(Path.is_file, Path().rglob("*"))
    assert [path.name for path in files if b"MADEUP" in path.read_bytes()] == ["received"]
    assert Path("received").read_text() == "MADEUP111 MADEUP222 MADEUP333"
