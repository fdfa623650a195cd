"""One run through 20 events on a real, private SLURM cluster, with nobody to help it.

    sudo python -m benchmarks.drill

It needs what `make test-slurm` does. The drill only does harm, and repairs the cluster: it never
submits, releases or hurries the job. The seed fixes the events' order and the steps aimed at.
"""

import argparse
import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import psutil

from baton.config.schema import CheckpointConfig
from baton.runs.attempts import Attempt, History
from benchmarks.common import ENVIRONMENT, print_table, rows, train
from tests.slurm.cluster import Cluster, new_cluster
from tests.support import assert_same_run, wait_for

RUN = Path("run")
OVERRIDES = [
    "experiment=debug",
    "datamodule.batch_size=96",
    "datamodule.micro_batch_size=24",
    "model.dropout=0.1",
    "trainer.devices=2",
    "trainer.val_check_interval=100",
    "trainer.watchdog_minutes=0.25",
    "checkpoint.every_n_steps=25",
]
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
WARNING_SECONDS = 120


class Events:
    def __init__(self, cluster: Cluster, job: str) -> None:
        self.cluster, self.job = cluster, job

    def warning(self) -> None:
        self.cluster.ask("scancel", "--signal=USR1", self.job)

    def preemption(self) -> None:
        everything = ["-p", "high", "-N2", "--exclusive"]
        self.cluster.ask("sbatch", "--wait", *everything, "-o", "/dev/null", "--wrap", "true")

    def requeue_by_an_admin(self) -> None:
        self.cluster.ask("scontrol", "requeue", self.job)

    def killed_rank(self) -> None:
        os.kill(last_attempt().pid, signal.SIGKILL)

    def hung_rank(self) -> None:
        psutil.Process(last_attempt().pid).suspend()

    def suspension(self) -> None:
        self.cluster.ask("scontrol", "suspend", self.job)
        time.sleep(20)  # longer than the watchdog
        self.cluster.ask("scontrol", "resume", self.job)

    def controller_restart(self) -> None:
        self.cluster.stop_controller()
        self.cluster.revive()

    def warning_without_a_controller(self) -> None:
        self.cluster.stop_controller()
        os.kill(last_attempt().pid, signal.SIGUSR1)
        time.sleep(30)
        self.cluster.revive()

    def lost_node(self) -> None:
        self.cluster.crash(self.cluster.field(self.job, "NodeList"))
        time.sleep(30)
        self.cluster.revive()


PLAN = {
    Events.warning: 5,
    Events.preemption: 4,
    Events.requeue_by_an_admin: 2,
    Events.killed_rank: 3,
    Events.hung_rank: 1,
    Events.suspension: 2,
    Events.controller_restart: 1,
    Events.warning_without_a_controller: 1,
    Events.lost_node: 1,
}
HARMLESS = (Events.suspension, Events.controller_restart)


def last_attempt() -> Attempt:
    return History(RUN).read()[-1]


def drill(cluster: Cluster, overrides: list[str], spacing: int, chance: random.Random) -> None:
    (job,) = cluster.submit(*overrides, f"run_dir={RUN}")
    events, attempts = Events(cluster, job), 1

    def await_step(step: int) -> None:
        """In an attempt that has followed the last event."""
        checked = time.monotonic()
        while True:
            history = History(RUN).read()
            trains = len(history) >= attempts and history[-1].seconds_starting
            if trains and len(rows(RUN)) >= max(step, history[-1].start_step + 1):
                return
            if time.monotonic() > checked + 10:
                assert (state := cluster.field(job, "State")) not in ENDED, f"the job is {state}"
                checked = time.monotonic()
            time.sleep(0.2)

    plan = [event for event, count in PLAN.items() for _ in range(count)]
    for number, event in enumerate(chance.sample(plan, len(plan))):
        await_step(number * spacing + chance.randrange(spacing // 2, spacing))
        print(f"{number + 1}. step {len(rows(RUN))}: {name(event)}", flush=True)
        event(events)
        attempts += event not in HARMLESS
    wait_for(lambda: cluster.field(job, "State") in ENDED, seconds=600, pause=2)
    assert cluster.field(job, "State") == "COMPLETED"
    assert len(History(RUN).read()) == attempts


def name(event: object) -> str:
    return event.__name__.replace("_", " ")


def report(summary: dict) -> None:
    history = History(RUN).read()
    print_table(
        ["Attempt", "Node", "Ended by", "Steps", "Lost steps", "Seconds", "Of which training"],
        (
            [a.number, a.nodes, a.cause, f"{a.start_step}-{a.step}", after.steps_redone]
            + [f"{seconds:.1f}" for seconds in (a.ended - a.started, a.seconds_training)]
            for a, after in zip(history, [*history[1:], Attempt(0, 0)], strict=True)
        ),
    )
    # The median leaves out the attempts that were suspended, or waited for the controller.
    overhead = statistics.median(
        a.ended - a.started - a.seconds_training - a.seconds_validating
        for a in history
        if a.cause.startswith("SIG")
    )
    hour = 3600 - WARNING_SECONDS
    # A crash loses half of the time between two saves, and takes one more start.
    crash = CheckpointConfig().every_n_minutes * 60 / 2 + overhead
    print(f"Steps lost: {summary['steps_redone']} of {summary['step']}")
    print(f"Goodput of the drill: {summary['goodput']:.1%}")
    print(f"Start, saves and stop of an attempt: {overhead:.1f} s")
    print(f"Goodput of one-hour jobs: {1 - overhead / hour:.1%}")
    print(f"With a crash a day: {1 - overhead / hour - crash / 86400:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spacing", type=int, default=50, help="steps between two events")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    steps = (sum(PLAN.values()) + 1) * args.spacing
    overrides = [*OVERRIDES, f"trainer.max_steps={steps}"]
    ENVIRONMENT["OMP_NUM_THREADS"] = "1"  # as a task of the job has
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        with new_cluster() as cluster:
            drill(cluster, overrides, args.spacing, random.Random(args.seed))
            (summary,) = cluster.status(RUN)
        report(summary)
        train(Path("undisturbed"), *overrides)
        assert_same_run(RUN, "undisturbed")
        print("The weights and the curves are those of an undisturbed run, bit for bit.")


if __name__ == "__main__":
    main()
