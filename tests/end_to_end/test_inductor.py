"""Real Inductor, with the real compiler, on the CPU."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from baton.runs.attempts import History
from tests.gpu.machine import unavailable
from tests.support import RUN_PY, assert_same_run, losses, run_process, started, wait_for

pytestmark = pytest.mark.slow


def is_compiling(process):
    with suppress(psutil.NoSuchProcess):
        return any(child.name() == "cc1plus" for child in process.children(recursive=True))
    return False


def test_a_signal_spares_the_compiler_and_the_kernels_move_to_the_next_node(
    base, reference, workdir
):
    if not shutil.which("g++"):
        unavailable("Inductor needs g++, which is not installed")
    small = ["model.dropout=0", "model.n_layers=1", "trainer.max_steps=6"]
    command = [*RUN_PY, *base, *small, "trainer.compile=true"]

    def node(name):
        """Nodes share the cache, and not the temporary folder."""
        (workdir / name).mkdir()
        places = {"TMPDIR": str(workdir / name), "BATON_CACHE": str(workdir / "cache")}
        return places | {"TORCHINDUCTOR_CACHE_DIR": None}  # which torch has set in this process

    with started("setsid", *command, "run_dir=run", **node("first")) as process:
        wait_for(lambda: is_compiling(process))
        os.killpg(process.pid, signal.SIGUSR1)  # every process, as SLURM does
        assert process.wait(400) == 138, process.stderr.read()
    (attempt,) = History(Path("run")).read()
    assert (attempt.cause, attempt.saved_step) == ("SIGUSR1", 1)
    (archive,) = Path("cache/compile").iterdir()
    stored = archive.stat().st_mtime_ns

    second = node("second")
    for run in ("run", "whole"):
        done = run_process(*command, f"run_dir={run}", **second)
        assert done.returncode == 0, done.stderr
    assert archive.stat().st_mtime_ns == stored, "something was compiled again"
    assert not list(workdir.glob("*/tmp*"))
    assert_same_run("run", "whole")
    assert losses("run") == pytest.approx(losses(reference(*small)), abs=1e-4)


def test_a_missing_compiler_is_named(base, workdir):
    done = run_process(*RUN_PY, *base, "trainer.compile=true", "run_dir=run", CXX="no-compiler")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "no-compiler" in done.stderr and "trainer.compile=false" in done.stderr
    assert "Traceback" in Path("run/train.log").read_text()
