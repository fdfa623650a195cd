"""Stdout that is closed, full or gone, and a locale that knows only ASCII."""

import json
import os
import subprocess

import pytest

from tests.support import RUN_PY, environment, run_process, write_corpus

ASCII = {"LC_ALL": "C", "PYTHONUTF8": None}  # Python then chooses UTF-8 by itself


def redirected(how, *argv, **variables):
    return run_process("sh", "-c", f'exec "$@" {how}', "sh", *RUN_PY, *argv, **variables)


@pytest.mark.parametrize("how", [">/dev/full", ">&-"])
@pytest.mark.parametrize("command", ["status", "--version", "status --help"])
def test_a_command_that_cannot_print_says_so(workdir, how, command):
    done = redirected(how, *command.split())
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert done.stderr.startswith("error: Could not write to stdout")


def test_a_reader_that_has_gone_is_no_error_to_report(workdir):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*RUN_PY, "status"], stdout=writing, stderr=-1, env=environment())
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_a_run_finishes_in_ascii_with_nowhere_to_print(baton, workdir):
    (workdir / "données").mkdir()
    data = ["datamodule=files", f"datamodule.path='{write_corpus(workdir / 'données')}'"]
    (workdir / "loud.py").write_text(
        "from lightning.pytorch import Callback\n"
        "class Loud(Callback):\n"
        "    def on_train_batch_end(self, *_): print('\\u00e9', flush=True)\n"
    )
    argv = ["experiment=debug", *data, "trainer.max_steps=2", "+callbacks.a._target_=loud.Loud"]
    assert redirected(">/dev/full 2>&- <&-", *argv, "run_dir='é'", **ASCII).returncode == 0
    assert json.loads(baton("status", "é", "--json").out)[0]["state"] == "finished"
    assert "already finished" in baton("resume", "é").err
    shown = run_process(*RUN_PY, "status", ".", PYTHONIOENCODING="ascii")
    assert shown.returncode == 0 and "\\xe9" in shown.stdout
