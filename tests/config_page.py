"""Writes docs/config.md from the schema: `python -m tests.config_page`."""

import json
from itertools import groupby

from baton.config.parse import keys
from baton.config.schema import Config, Phase, RopeScaling, SourceConfig
from tests.support import ROOT

PAGE = ROOT / "docs" / "config.md"
HEAD = """\
# Config

<!-- Written by `python -m tests.config_page`, from src/baton/config/schema.py. -->

```sh
baton experiment=hf_wikitext optimizer=muon trainer.max_steps=2000
baton experiment=hf_wikitext optimizer=muon --cfg job    # print the config instead of training
```

Hydra composes a config from the groups below, and you can override any key on this page without a `+`.
The launcher's keys are listed under [SLURM](slurm.md#settings).

| Group | Options |
|---|---|
{groups}

An experiment of your own goes in `conf/experiment/mine.yaml`, and runs with
`baton --config-dir conf experiment=mine`:

```yaml
# @package _global_
defaults:
  - hf_wikitext
  - override /optimizer: muon

trainer:
  max_steps: 2000
callbacks:
  mine:
    _target_: my_module.MyCallback  # found in the working directory, or installed
```

On the command line that callback is `+callbacks.mine._target_=my_module.MyCallback`.
[Your own code](own-code.md) explains how to replace the model, loss, optimizer or data, and how to pass
Lightning's other Trainer arguments.

For tab completion, run `eval "$(baton -sc install=bash)"`. In YAML, put quotes around a `max_time` with
colons, or it is read as a number in base 60.

The defaults below are the schema's, and a group or an experiment may override them. A key marked ● changes
the result. It is [part of the run's name](resume.md#which-run-a-command-means), and cannot change once the run has
started, except in a [branch](branches.md).
"""


def render():
    folders = sorted(path for path in (ROOT / "configs").iterdir() if any(path.glob("*.yaml")))
    groups = [
        f"| `{folder.name}=` | "
        + ", ".join(f"`{p.stem}`" for p in sorted(folder.glob("*.yaml")))
        + " |"
        for folder in folders
    ]
    lines = [HEAD.format(groups="\n".join(groups))]
    every = [*keys(Config()), *keys(RopeScaling(), "model.rope_scaling.")]
    every += [
        key
        for key in keys(SourceConfig(), "datamodule.mixture.NAME.")
        if key[0].endswith((".weight", ".source"))
    ]
    every += keys(Phase(), "datamodule.phases.N.")
    section_of = lambda entry: entry[0].rpartition(".")[0]  # noqa: E731
    order = list(dict.fromkeys(map(section_of, every)))
    for section, entries in groupby(
        sorted(every, key=lambda e: order.index(section_of(e))), section_of
    ):
        lines += [
            f"## {section or 'Top level'}\n",
            "| Key | Default | | Meaning |",
            "|---|---|---|---|",
        ]
        for name, default, declared in entries:
            about = declared.metadata
            choices = (
                " One of " + ", ".join(f"`{c}`" for c in about["choices"]) + "."
                if about["choices"]
                else ""
            )
            shown = default if isinstance(default, str) else json.dumps(default)
            lines.append(
                f"| `{name}` | `{shown}` | {'●' * about['changes_result']} | {about['doc']}{choices} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
