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

Hydra composes an experiment from groups, and any key below can be overridden without a `+`.
`baton experiment=NAME --cfg job` prints the result. The [launcher's keys](slurm.md#settings) are apart.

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
[Your own code](own-code.md) has the rest: the model, the loss, the optimizer, the data, and
`+trainer.NAME=` for Lightning's other arguments.

Tab completion comes from `eval "$(baton -sc install=bash)"`. Quote a `max_time` with colons in YAML,
which would otherwise read it as a number in base 60.

Below, the defaults are the schema's, before any group or experiment. A key marked ● changes the
result: it [names the run](resume.md#which-run-a-command-means), and is fixed once the run has begun.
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
