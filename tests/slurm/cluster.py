"""A real, private, two-node SLURM cluster."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import RUN_PY, SEARCH_PATH, run_process, wait_for

SANDBOX = Path(__file__).with_name("sandbox")
FORKED = Path(__file__).with_name("forked")
# A job that is submitted with these variables starts each of its tasks as a new interpreter.
UNFORKED = {"BATON_TEST_TASK_SERVER": None}
# A job passes through many other states, such as SIGNALING while SLURM sends it its warning.
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY")
SUBMIT = ("-m", "hydra/launcher=submitit_slurm", "hydra.launcher.wait=false", "experiment=debug")


def spelt_out(overrides):
    """`L.` is the launcher, and `A.` its additional parameters."""
    overrides = overrides.replace("A.", "+L.additional_parameters.")
    return overrides.replace("L.", "hydra.launcher.").split()


class Cluster:
    def __init__(self, folder, variables):
        self.folder = Path(folder)
        path = f"{folder}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
        self.variables = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path}
        self.variables |= {"PYTHONPATH": f"{FORKED}:{SEARCH_PATH}"} | variables

    def run(self, *command, cwd=None, **extra):
        return run_process(*command, cwd=cwd, **self.variables | extra)

    def ask(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def baton(self, *argv, **options):
        return self.run(*RUN_PY, "-m", "hydra/launcher=submitit_slurm", *argv, **options)

    def submit(self, *argv, **options):
        """The ids of the jobs that were queued."""
        done = self.baton("hydra.launcher.wait=false", *argv, **options)
        assert done.returncode == 0, done.stderr
        lines = done.stdout.splitlines()
        return [line.split()[2].rstrip(":") for line in lines if line.startswith("Submitted")]

    def field(self, job, name):
        return self.ask("squeue", "-h", "--array", "--states=all", "-j", job, "-O", f"{name}:200")

    def restarts(self, job):
        return int(self.field(job, "RestartCnt"))

    def until(self, job, condition):
        """Wait, and meanwhile spare a requeued job SLURM's delay."""

        def poll():
            if condition():
                return True
            if self.field(job, "Reason") == "BeginTime":
                time.sleep(1.5)  # a node refuses a job in the second in which it killed it
                self.run("scontrol", "update", f"JobId={job}", "StartTime=now")
            return False

        wait_for(poll, seconds=240, pause=0.4)

    def crash(self, node):
        """Kill the node's daemons and jobs, and spare the controller its wait to notice."""
        here = {"SLURM_CONF": self.variables["SLURM_CONF"], "SLURMD_NODENAME": node}
        everyone = psutil.process_iter(["environ"])
        tasks = [p for p in everyone if here.items() <= (p.info["environ"] or {}).items()]
        slurmd = psutil.Process(int((self.folder / f"pids/slurmd-{node}").read_text().split()[0]))
        stepds = [p.parent() for p in tasks if p.parent().name() == "slurmstepd"]
        for act in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another go
            for process in (slurmd, *stepds, *tasks):
                with suppress(psutil.NoSuchProcess):
                    act(process)
        self.ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=crashed")

    def stop_controller(self):
        subprocess.run([SANDBOX, "stop-controller", self.folder], check=True)

    def revive(self):
        """Start the daemons that were stopped or killed."""
        subprocess.run([SANDBOX, "revive", self.folder], check=True)

    def occupy(self, *nodes, partition="high"):
        """A job that takes these nodes whole, from any that is on them, until it is cancelled."""
        where = ["-p", partition, "--exclusive", f"--nodelist={','.join(nodes)}"]
        return self.ask("sbatch", "--parsable", *where, "-o", "/dev/null", "--wrap", "sleep 9999")

    def preempt(self):
        """Take both nodes from every job, for a moment."""
        everything = ["-p", "high", "-N2", "--exclusive"]
        self.ask("sbatch", *everything, "-o", "/dev/null", "--wrap", "true")

    def status(self, path):
        return json.loads(self.ask(*RUN_PY, "status", path, "--json"))

    def reach_gate(self, job, run, step):
        self.until(job, lambda: (run / f".fault_backward_{step}_gate_0").exists())

    def clear(self):
        self.run("scancel", "--me")
        wait_for(lambda: not self.ask("squeue", "-h"), pause=0.4)

    def final_state(self, job):
        states = []

        def has_ended():
            states.append(self.field(job, "State"))
            return states[-1] in ENDED

        self.until(job, has_ended)
        return states[-1]


@contextmanager
def new_cluster(variables, **settings):
    """`variables` are for every command, and `settings` are the sandbox script's."""
    folder = tempfile.mkdtemp(prefix="slurm-", dir="/tmp")  # short, for the sake of socket paths
    Path(folder).chmod(0o755)
    subprocess.run([SANDBOX, "up", folder], check=True, env=os.environ | settings)
    cluster = Cluster(folder, variables)
    try:
        yield cluster
    finally:
        cluster.revive()  # or the jobs could not be ended
        subprocess.run([SANDBOX, "down", folder], check=True)
        shutil.rmtree(folder)
