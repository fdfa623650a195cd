"""A user's small project, and the things that its owner does to it."""

import json
import shlex
from pathlib import Path

NET = """\
from baton.models.gpt import SwiGLU


class Scaled(SwiGLU):
    def forward(self, x):
        return 1 * super().forward(x)
"""
TINY = [
    *("experiment=debug", "datamodule=files", "datamodule.path=corpus.jsonl", "logger=none"),
    *("datamodule.seq_len=16", "datamodule.val_tokens=64", "model.n_layers=1"),
    *("trainer.max_steps=6", "trainer.sample_tokens=0", "checkpoint.every_n_steps=2"),
    "scheduler=constant",
]
OWN = [*TINY, "model.mlp=net.Scaled"]
STOP = "trainer.max_time=0.000001"  # the attempt saves and ends after one step


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def succeeds(result):
    assert result.code == 0, result.err
    return result


def printed(result):
    return json.loads(succeeds(result).out)


def advice(result, label):
    """The words of the command that a refusal gives after `label`."""
    assert result.code == 2, result.err
    (line,) = [line for line in result.err.splitlines() if line.strip().startswith(label)]
    return shlex.split(line.partition(" baton ")[2])
