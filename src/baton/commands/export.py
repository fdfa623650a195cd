"""Write a model as a Hugging Face folder, which `transformers` loads with no custom code.

baton export logs/quickstart/default my-model
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from baton import __version__
from baton.errors import InputError
from baton.flags import Dtype, Model, TrustCode, require_positive
from baton.models.huggingface import cannot_export
from baton.runs.atomic import whole_folder

if TYPE_CHECKING:
    from baton.inference.pretrained import Pretrained

CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [baton]
---

# {name}

A causal language model with the {family} architecture, exported by Baton {version}.

| | |
|---|---|
{rows}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained({name!r})
tokenizer = AutoTokenizer.from_pretrained({name!r})
```
"""


@dataclass
class Flags:
    model: Model
    out_dir: Annotated[Path, Argument(metavar="OUT_DIR", help="a new or empty folder")]
    overwrite: Annotated[bool, Option("--overwrite", help="replace an earlier export")] = False
    context: Annotated[int | None, Option(help="to declare (default: as trained)")] = None
    dtype: Dtype = "float32"
    trust_code: TrustCode = False


def run(args: Flags) -> None:
    from baton.inference.pretrained import open_pretrained

    require_positive(args, "context")
    target = check_target(args.out_dir, args.overwrite)
    pretrained = open_pretrained(args.model, trust_code=args.trust_code)
    context = args.context or pretrained.context

    for name, node in pretrained.model_config.parts.items():
        raise cannot_export(f"model.{name}={node['_target_']}")
    pretrained.require_trust()

    import torch

    from baton.models.export import write_model
    from baton.models.network import count_parameters

    with whole_folder(target, args.overwrite) as folder:
        tokenizer, model = pretrained.load_tokenizer(), pretrained.load(getattr(torch, args.dtype))
        if args.context and pretrained.model_config.node:
            raise InputError("--context is for Baton's GPT. This model keeps its own config's.")
        family = write_model(folder, model, context, tokenizer.eos_id)
        tokenizer.save(folder)
        card = model_card(target.name, family, pretrained, count_parameters(model), context)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
    print(args.out_dir)


def check_target(path: Path, overwrite: bool) -> Path:
    try:
        target = path.expanduser().resolve()
        held = [entry.name for entry in target.iterdir()] if target.exists() else []
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} cannot be used as a folder: {error}") from error
    if target == Path.cwd():
        raise InputError("OUT_DIR is the working directory. Name a new folder inside it.")
    if held and "config.json" not in held:
        raise InputError(f"{path} is not empty, and is not an earlier export. Choose a new folder.")
    if held and not overwrite:
        raise InputError(f"{path} already holds a model. Choose a new folder, or add --overwrite.")
    return target


def model_card(
    name: str, family: str, pretrained: Pretrained, parameters: int, context: int
) -> str:
    shape = pretrained.model_config
    facts = {"Parameters": f"{parameters:,}"}
    if shape.is_stock:
        facts["Shape"] = f"{shape.n_layers} layers of width {shape.dim}, {shape.n_heads} heads"
        facts["Vocabulary"] = f"{shape.vocab_size:,} tokens"
    facts["Context"] = f"{context:,} tokens"
    if pretrained.checkpoint:
        config, progress = pretrained.config(), pretrained.checkpoint.progress()
        if config.init_from:
            facts["Started from"] = public_name(config.init_from)
        data = config.datamodule
        facts["Data"] = (
            data.node["_target_"] if data.node else public_name(data.path or data.source)
        )
        facts["Training"] = f"{progress.step:,} steps"
        if tokens := progress.more.get("tokens"):
            facts["Training"] += f", {tokens:,} tokens"
        if progress.more.get("averaged_weights"):
            facts["Weights"] = "averaged over the training steps"
        if progress.val_loss is not None:
            facts["Last validation loss"] = f"{progress.val_loss:.4f} nats a token"
    rows = "\n".join(f"| {key} | {value} |" for key, value in facts.items())
    return CARD.format(name=name, family=family, version=__version__, rows=rows)


def public_name(source: str) -> str:
    """A Hub id as it is, and of a path only its last part: a card gets published."""
    path = Path(source)
    return source if len(path.parts) == 2 and not path.is_absolute() else path.name
