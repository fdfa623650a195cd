"""Run directories written by hand, so that a test chooses every number in them."""

import json
from functools import reduce
from pathlib import Path

from baton.branches import lineage
from baton.config.parse import from_dict, to_yaml
from baton.runs.attempts import Attempt, History
from baton.runs.directory import Run

TINY = {
    "model.dim": 8,
    "model.n_layers": 1,
    "model.n_heads": 2,
    "model.n_kv_heads": 1,
    "model.mlp_dim": 16,
    "model.vocab_size": 257,
    "datamodule.seq_len": 10,
    "datamodule.batch_size": 10,
    "datamodule.order": 2,
    "trainer.max_steps": 4,
}


def config(settings=()):
    values, settings = {}, dict(settings)
    tiny = {key: value for key, value in TINY.items() if key.split(".")[0] not in settings}
    for key, value in (tiny | settings).items():
        *sections, leaf = key.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), sections, values)[leaf] = value
    return from_dict(values)


def pin(tokenizer="bytes", **splits):
    local = {name: {"digest": text, "files": {"a.txt": text}} for name, text in splits.items()}
    return {"version": 2, "tokenizer": tokenizer, "local": local}


def make(name, loss, settings=(), *, seed=0, steps=4, data=None, columns=(), **attempt):
    """`loss` is the last one, and each step before has 1 more. A step takes 100 tokens and 2 s."""
    path = Path("logs", name).absolute()
    record = {"cause": "finished", "step": steps, "saved_step": steps, "ended": 1800} | attempt
    History(path).write(Attempt(1, 0, **record))
    if settings is not None:
        (path / "config.yaml").write_text(to_yaml(config({"seed": seed} | dict(settings))))
    columns = dict(columns)
    lines = [["step", "tokens", "tokens_per_s", "val/loss", *columns]]
    lines += [[n, 100 * n, 50, loss + steps - n, *columns.values()] for n in range(1, steps + 1)]
    (path / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in lines))
    if data:
        (folder := path / "checkpoints" / f"step_{steps}").mkdir(parents=True)
        (folder / "data.json").write_text(json.dumps(data))
    return path


def branch(name, loss, settings, ancestors, *, seed=0):
    """`ancestors` has each earlier stage's settings, by its last step."""
    own = {"branch.parent": f"/gone/{name}", "branch.step": max(ancestors)} | settings
    path = make(name, loss, own, seed=seed)
    stages = [lineage.Stage(config({"seed": seed} | v), last) for last, v in ancestors.items()]
    lineage.write(Run(path), lineage.Lineage(stages, stages[-1].config, stages[-1].config))
    return path
