"""The shipped experiments on one GPU: speed, memory beside `baton plan`, a save and a requeue.

python -m benchmarks.gpu [speed] [save] [requeue] [CASE ...] [KEY=VALUE ...]

It needs no network. A case such as `1b` limits `speed` to those named, and overrides go to all.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import BATON, ENVIRONMENT, print_table, rows, spread, train
from benchmarks.overheads import STOPWATCH

# Which ids occur does not change the work, so bytes stand in for GPT-2's tokenizer.
OFFLINE = ["datamodule=python_stdlib", "datamodule.tokenizer=bytes", "model.vocab_size=50257"]
BRIEF = ["datamodule.val_tokens=65536", "trainer.sample_tokens=0", "trainer.log_every_n_steps=1"]
SMALL = ["experiment=fineweb_124m", *OFFLINE, *BRIEF]
# An eighth of the batch, as each GPU of a node has.
LARGE = ["experiment=fineweb_1b", *OFFLINE, *BRIEF, "datamodule.batch_size=64"]
CASES = {
    "124m": SMALL,
    "124m-not-deterministic": [*SMALL, "trainer.deterministic=false"],
    "124m-muon": [*SMALL, "optimizer=muon"],
    "1b": LARGE,
    "1b-not-deterministic": [*LARGE, "trainer.deterministic=false"],
}
WARM_UP, TIMED = 3, 7


@contextmanager
def running(run: Path, steps: int, *overrides: str, **variables: str) -> Iterator[subprocess.Popen]:
    """A run that has just logged that many more steps. Afterwards it is killed."""
    wanted, command = len(rows(run)) + steps, [*BATON, *overrides, f"run_dir={run}"]
    with (
        tempfile.TemporaryFile("w+") as said,
        subprocess.Popen(command, env=ENVIRONMENT | variables, stderr=said) as process,
    ):
        try:
            while len(rows(run)) < wanted:
                if process.poll() is not None:
                    said.seek(0)
                    raise SystemExit(said.read())
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


def gigabytes_in_use() -> float:
    """On the first GPU: also CUDA's own, and what torch's allocator keeps at hand."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=memory.used", "--format=csv,noheader"]
    return float(subprocess.check_output(query, text=True).split()[0]) * 2**20 / 1e9


def speed(folder: Path, overrides: list[str]) -> None:
    """The run's own log, after a validation, so that its memory counts too."""
    lines = []
    for name in [name for name in CASES if name in sys.argv] or CASES:
        argv = [*CASES[name], f"trainer.val_check_interval={WARM_UP - 1}", *overrides]
        plan = subprocess.check_output([*BATON, "plan", *argv], text=True)
        with running(folder / name, WARM_UP + TIMED, *argv):
            in_use = gigabytes_in_use()
        timed = rows(folder / name)[WARM_UP:][:TIMED]
        lines.append(
            [
                name,
                re.search(r"Micro-batch +(.+) tokens", plan)[1],
                spread([float(row["tokens_per_s"]) for row in timed], ",.0f"),
                spread([float(row["mfu"]) for row in timed], ".1%") if timed[0]["mfu"] else "n/a",
                re.search(r"Memory a device +([\d.]+)", plan)[1],
                f"{float(timed[-1]['memory_gb']):.2f}",
                f"{in_use:.2f}",
            ]
        )
    header = ["Run", "A pass", "Tokens/s", "MFU", "Planned GB", "Tensors, GB", "In use, GB"]
    print_table(header, lines)


def save(folder: Path, overrides: list[str]) -> None:
    """How long training stands still. The steps between two saves outlast the writing."""
    every = ["trainer.max_steps=16", "checkpoint.every_n_steps=5"]
    train(folder, *SMALL, *every, STOPWATCH, *overrides)
    steps = json.loads((folder / "stopwatch.json").read_text())
    first, *later = (step["after"] for step in steps[4::5])
    print_table(["First background save, s", "Later ones, s"], [[f"{first:.3g}", spread(later)]])


def requeue(folder: Path, overrides: list[str]) -> None:
    """The first start compiles, and the others begin from its kernels."""
    cache, starting, leaving = folder / "cache", [], []
    argv = [*SMALL, "datamodule.batch_size=64", *overrides]
    for _ in range(4):
        began = time.monotonic()
        with running(folder / "run", 1, *argv, BATON_CACHE=str(cache)) as process:
            starting.append((warned := time.monotonic()) - began)
            process.send_signal(signal.SIGUSR1)
            process.wait()
            leaving.append(time.monotonic() - warned)
    print_table(
        ["Signal to exit, s", "Start to a step's end, s", "The same, compiling, s"],
        [[spread(leaving), spread(starting[1:]), f"{starting[0]:.3g}"]],
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, save, requeue)}
    given = [word for word in sys.argv[1:] if "=" in word]
    if unknown := set(sys.argv[1:]) - {*parts, *CASES, *given}:
        raise SystemExit(f"{', '.join(unknown)}: not one of {', '.join([*parts, *CASES])}.")
    if not shutil.which("nvidia-smi"):
        raise SystemExit("This needs an NVIDIA GPU.")
    for name in [name for name in parts if name in sys.argv] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), given)
