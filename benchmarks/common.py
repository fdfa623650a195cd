"""What the benchmarks share: a way to train, and a way to state figures."""

import csv
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
BATON = [sys.executable, str(ROOT / "run.py")]
# So that a run can name the callbacks in this folder.
SEARCH_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = os.environ | {"PYTHONPATH": SEARCH_PATH}
# The 39M model with its real tokenizer, on text that every machine has.
GPT_40M = ["experiment=hf_wikitext", "datamodule=python_stdlib", "trainer.sample_tokens=0"]


def train(run: Path, *overrides: str, **variables: str) -> None:
    command = [*BATON, *overrides, f"run_dir='{run}'"]
    done = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def rows(run: Path) -> list[dict[str, str]]:
    path = run / "metrics.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def spread(values: Sequence[float], style: str = ".3g") -> str:
    """The median, with the least and the greatest."""
    return f"{statistics.median(values):{style}} ({min(values):{style}}-{max(values):{style}})"


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rows = (header, ["---"] * len(header), *lines)
    return "".join("| " + " | ".join(map(str, cells)) + " |\n" for cells in rows)


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    print(table(header, lines), flush=True)


def use_pretend_gpus(count: int) -> None:
    """For every process that is started with `ENVIRONMENT` from here on."""
    pretend = ROOT / "tests/gpu/pretend"
    ENVIRONMENT.pop("CUDA_VISIBLE_DEVICES", None)
    ENVIRONMENT["PYTHONPATH"] = os.pathsep.join([str(pretend), ENVIRONMENT["PYTHONPATH"]])
    for variables in (ENVIRONMENT, os.environ):  # this process may ask nvidia-smi too
        variables["PRETEND_GPUS"] = str(count)
        variables["PATH"] = os.pathsep.join([str(pretend / "bin"), variables["PATH"]])
