"""Interrupt a 2-rank FSDP run at random, and check that it ends as an undisturbed one does.

    python -m benchmarks.chaos --interruptions 100

The seed fixes the signals, their targets and the moments aimed at; where in a step each lands is
up to the machine. A run that finishes early is checked, and the drill goes on with a new one.
"""

import argparse
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from baton.runs.attempts import History
from baton.runs.checkpoints import saved_steps
from benchmarks.common import BATON, ENVIRONMENT, print_table, train
from tests.support import assert_same_run, small_run, write_corpus

SIGNALS = ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGKILL", "SIGKILL"]
TARGETS = ["the launcher", "rank 0", "rank 1", "all"]
MOMENTS = ["starting", "training", "training", "saving", "saving"]


def await_moment(moment: str, run: Path, process: psutil.Popen, delay: float) -> None:
    """`delay`, from 0 to 1, spreads the interruptions over the moment."""

    def wait(condition) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.002)

    log = run / "train.log"
    offset = log.stat().st_size if log.exists() else 0
    wait(lambda: len(process.children()) == 2)
    if moment == "starting":
        time.sleep(4 * delay)
        return
    wait(lambda: log.exists() and b"tokens a step" in log.read_bytes()[offset:])
    time.sleep(delay)
    if moment == "saving":
        wait(lambda: any(run.glob("checkpoints/.step_*.tmp")))
        time.sleep(0.15 * delay)


def interrupt(command: list[str], run: Path, chance: random.Random) -> tuple[str, str] | None:
    """One attempt. Returns what it was sent and when, or None if the run finished first."""
    name, target, moment = map(chance.choice, (SIGNALS, TARGETS, MOMENTS))
    process = psutil.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    await_moment(moment, run, process, chance.random())
    ranks = [] if process.poll() is not None else sorted(process.children(), key=lambda p: p.pid)
    victims = {"the launcher": [process], "rank 0": ranks[:1], "rank 1": ranks[1:]}
    for victim in victims.get(target, [process, *ranks]):
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.Signals[name])
    said = process.communicate(timeout=120)[1].decode()  # the pipe closes with the last rank
    if process.returncode == 0:
        return None
    if name != "SIGKILL":
        assert process.returncode == 128 + signal.Signals[name], said
        lost = History(run).read()[-1].step - max(saved_steps(run / "checkpoints"))
        assert lost == 0, f"{lost} completed steps were lost:\n{said}"
    return name, moment


def drill(folder: Path, interruptions: int, steps: int, seed: int) -> tuple[Counter, int]:
    overrides = [*small_run(write_corpus(folder)), "trainer.devices=2", "checkpoint.keep_last=1"]
    overrides += [f"trainer.max_steps={steps}", "optimizer=muon"]
    reference, run = folder / "reference", folder / "run"
    train(reference, *overrides)
    chance, landed, runs = random.Random(seed), Counter(), 0
    while landed.total() < interruptions:
        while landed.total() < interruptions and (
            blow := interrupt([*BATON, *overrides, f"run_dir={run}"], run, chance)
        ):
            landed[blow] += 1
        train(run, *overrides)
        assert_same_run(run, reference)
        shutil.rmtree(run)
        runs += 1
    return landed, runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--interruptions", type=int, default=100)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        landed, runs = drill(Path(folder), args.interruptions, args.steps, args.seed)
    moments = list(dict.fromkeys(MOMENTS))
    print_table(
        ["Signal", *(f"While {moment}" for moment in moments)],
        ([name, *(landed[name, moment] for moment in moments)] for name in dict.fromkeys(SIGNALS)),
    )
    print(f"{landed.total()} interruptions, in {runs} run(s) of {args.steps} steps.")
    print("Weights, CSV and TensorBoard series equal the undisturbed run's, bit for bit.")


if __name__ == "__main__":
    main()
