"""What real sites do that the sandbox does not, each staged on the real SLURM."""

import fcntl
import os
import signal
import sys
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from baton.cluster.slurm import client as slurm
from baton.runs.attempts import History
from tests.support import RUN_PY, assert_same_run, causes, fault, gates

pytestmark = pytest.mark.slurm

# Each stands in for an image's Python, and takes from the task what such an image lacks.
IMAGES = {
    "no_scontrol": "export PATH=/nowhere",
    "no_config": "export PATH=/usr/bin SLURM_CONF=/nowhere/slurm.conf",
    "no_munge": "sed s/munge.socket/none/ $SLURM_CONF >own.conf\n"
    "export PATH=/usr/bin SLURM_CONF=$PWD/own.conf",
}
# As enroot's hook does, it sets some of torchrun's variables. It has no LOCAL_WORLD_SIZE.
ENROOT = "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS"
# Listens, and never speaks, on the port that the job's step would take first.
SQUATTER = """import os, socket, sys
from baton.cluster.slurm import ports
taken = socket.create_server(("", ports.candidates()[0]))
taken.set_inheritable(True)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def python_after(lines, name):
    """An override that starts the tasks' Python through a script."""
    path = Path(f"{name}.sh").absolute()
    path.write_text(f'#!/bin/sh\n{lines}\n: >{name}.ran\nexec {sys.executable} "$@"\n')
    path.chmod(0o755)
    return f"hydra.launcher.python={path}"


class BreaksRequeueing(Callback):
    def on_train_start(self, trainer, module):
        slurm.requeue = lambda job: {}["planted"]


def test_the_script_requeues_for_a_task_that_cannot(cluster, base, reference):
    harms = {name: python_after(lines, name) for name, lines in IMAGES.items()}
    harms["bug"] = f"+callbacks.bug._target_={__name__}.BreaksRequeueing"
    argv = [*base, fault("backward@3@SIGUSR1")]
    jobs = {name: cluster.submit(*argv, harm, f"run_dir={name}")[0] for name, harm in harms.items()}
    for name, job in jobs.items():
        assert (cluster.final_state(job), cluster.restarts(job)) == ("COMPLETED", 1), name
        assert causes(name) == ["SIGUSR1", "finished"]
        assert "up to `baton retry`" in Path(name, "train.log").read_text()
        assert_same_run(name, reference())
    assert {path.stem for path in Path().glob("*.ran")} == IMAGES.keys()
    assert "KeyError: 'planted'" in Path("bug/train.log").read_text()


def test_a_fault_of_one_node_moves_the_job_and_bad_input_ends_it(cluster, base, reference, workdir):
    (moved,) = cluster.submit(*base, "run_dir=moved", fault("backward@6@cublas*@n1"))
    missing = ["datamodule.path=nowhere.txt", "hydra.launcher.prepare=false"]
    (refused,) = cluster.submit(*base, "run_dir=refused", *missing)
    assert (cluster.final_state(refused), cluster.restarts(refused)) == ("FAILED", 0)
    assert "nowhere.txt" in cluster.status("refused")[0]["cause"]
    assert cluster.final_state(moved) == "COMPLETED"
    ends = [(attempt.nodes, attempt.cause) for attempt in History(workdir / "moved").read()]
    assert ends == [("n1", "error"), ("n2", "finished")]
    assert_same_run("moved", reference())


def test_a_users_preferences_for_slurms_commands_change_nothing(cluster, base, workdir):
    site = {"SLURM_TIME_FORMAT": "%a %T", "SQUEUE_PARTITION": "high", "SINFO_STATES": "down"}
    (job,) = cluster.submit(
        *base, "run_dir=run", gates(3), "hydra.launcher.partition=grace", **site
    )
    cluster.reach_gate(job, workdir / "run", 3)
    blocker = cluster.occupy("n1", "n2")
    cluster.until(job, lambda: cluster.field(job, "State") == "PENDING")
    assert "queued" in cluster.ask(*RUN_PY, "status", "run", **site)
    cluster.ask("scancel", blocker)
    assert cluster.final_state(job) == "COMPLETED"
    assert causes("run") == ["SIGTERM", "finished"]


def test_a_job_takes_over_the_lock_of_its_crashed_attempt(cluster, base, reference, workdir):
    """This process keeps the lock, as an NFSv3 server would for a node that is gone."""
    (job,) = cluster.submit(*base, "run_dir=run", fault("backward@6@hang"))
    cluster.until(job, (workdir / "run/.fault_backward_6_hang_0").exists)
    with (workdir / "run/.lock").open() as kept:
        os.kill(History(workdir / "run").read()[-1].pid, signal.SIGKILL)
        fcntl.flock(kept, fcntl.LOCK_EX)
        assert cluster.final_state(job) == "COMPLETED"
    assert causes("run") == ["killed", "finished"]
    assert_same_run("run", reference())


def test_two_nodes_meet_under_enroots_variables_with_their_port_taken(
    cluster, base, reference, workdir
):
    (workdir / "squatter.py").write_text(SQUATTER)
    lines = f'{ENROOT}\n[ $RANK = 0 ] && set -- squatter.py "$@"'
    (job,) = cluster.submit(
        *base, "run_dir=run", "trainer.num_nodes=2", python_after(lines, "site")
    )
    assert (cluster.final_state(job), cluster.restarts(job)) == ("COMPLETED", 0)
    assert_same_run("run", reference("trainer.devices=2"))
