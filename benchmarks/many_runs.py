"""What many runs cost: submitting 100, `baton status` on 1,000 attempts, `baton compare` on 200.

python -m benchmarks.many_runs [submit] [status] [compare]

`submit` starts the private cluster of `tests/slurm/sandbox`, so it needs root and SLURM.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from baton.config.parse import read_config, to_yaml
from baton.runs.attempts import History
from baton.storage.atomic import write_text
from benchmarks.common import BATON, ENVIRONMENT, ROOT, print_table, spread, train

SANDBOX = ROOT / "tests" / "slurm" / "sandbox"
SUBMIT = [
    "-m",
    "hydra/launcher=submitit_slurm",
    "experiment=debug",
    "hydra.launcher.wait=false",
    "+hydra.launcher.additional_parameters.hold=true",  # or the jobs would take the cores
]
SWEEPS = {
    "One member": (1, ["seed=1"]),
    "100 seeds": (100, ["seed=range(100)"]),
    "10 rates x 5 seeds x 2 optimizers": (
        100,
        ["optimizer.lr=range(0.001,0.0105,0.001)", "seed=range(5)", "optimizer=adamw,muon"],
    ),
}
ATTEMPTS = 1000
RATES, SEEDS = 40, 5


def timed(folder: Path, *argv: str, **variables: str) -> tuple[float, list[str]]:
    """The whole command's seconds, and the lines that it prints."""
    began, env = time.monotonic(), ENVIRONMENT | variables
    done = subprocess.run([*BATON, *argv], cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.monotonic() - began, done.stdout.splitlines()


def submit(folder: Path) -> None:
    cluster = folder / "slurm"
    variables = {"PATH": f"{cluster}/bin:{os.environ['PATH']}", "BATON_CACHE": f"{folder}/cache"}
    seconds: dict[str, list[float]] = {name: [] for name in SWEEPS}
    subprocess.run([SANDBOX, "up", cluster], check=True)
    try:
        for turn in range(10):  # the first fills the cache of tokens
            for number, (name, (members, overrides)) in enumerate(SWEEPS.items()):
                argv = [*SUBMIT, *overrides, f"log_dir=logs_{turn}_{number}"]
                taken, lines = timed(folder, *argv, **variables)
                assert len(lines) == members, lines
                seconds[name] += [taken] * bool(turn)
    finally:
        subprocess.run([SANDBOX, "down", cluster], check=True)
    one = statistics.median(seconds["One member"])
    print_table(
        ["Submitting", "Seconds", "Times one"],
        ([name, spread(s), f"{statistics.median(s) / one:.1f}"] for name, s in seconds.items()),
    )


def status(folder: Path) -> None:
    train(run := folder / "one", "experiment=debug")
    for number in range(ATTEMPTS):
        shutil.copytree(run, folder / "many" / str(number), symlinks=True, copy_function=os.link)
    (attempt,) = History(run).read()
    for number in range(2, ATTEMPTS + 1):
        History(run).write(replace(attempt, number=number))
    lines = []
    for name, place in (("One run of 1,000 attempts", "one"), ("1,000 runs of one", "many")):
        lines.append([name])
        for flags in ([], ["--json"]):
            turns = [timed(folder, "status", place, *flags) for _ in range(5)]
            assert len(turns[0][1]) > ATTEMPTS
            lines[-1].append(spread([taken for taken, _ in turns], ".2f"))
    print_table(["`baton status`", "Seconds", "With `--json`"], lines)


def compare(folder: Path) -> None:
    """One real run stands for all, with another rate and seed in each copy of its config."""
    train(run := folder / "one", "experiment=debug")
    config = read_config(run / "config.yaml")
    header, *logged = (run / "metrics.csv").read_text().splitlines()
    lines = []
    for length in (len(logged), 10_000):
        rows = (f"{n + 1},{logged[n % len(logged)].partition(',')[2]}" for n in range(length))
        text = "\n".join([header, *rows, ""])
        for number in range(RATES * SEEDS):
            copy = folder / str(length) / str(number)
            shutil.copytree(run, copy, symlinks=True, copy_function=os.link)
            config.seed, config.optimizer.lr = number % SEEDS, (number // SEEDS + 1) / 1000
            config.run_dir = config.logger["tensorboard"]["run_dir"] = str(copy)
            write_text(copy / "config.yaml", to_yaml(config))
            write_text(copy / "metrics.csv", text)
        lines.append([f"{RATES * SEEDS} runs of {length:,} rows"])
        for flags in ([], ["--plot", "curves.png"]):
            turns = [timed(folder, "compare", str(length), *flags) for _ in range(5)]
            assert sum(f" {SEEDS}/{SEEDS} " in line for line in turns[0][1]) == RATES
            lines[-1].append(spread([taken for taken, _ in turns], ".2f"))
    print_table(["`baton compare`", "Seconds", "With `--plot`"], lines)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (submit, status, compare)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch).chmod(0o755)  # as munge asks of the folders above its socket
            parts[name](Path(scratch))
