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

    import torch

    from baton.models.export import write_model
    from baton.models.weights import real_shape

    with whole_folder(target, args.overwrite) as folder:
        tokenizer, model = pretrained.load_tokenizer(), pretrained.load(getattr(torch, args.dtype))
        write_model(folder, model, context, tokenizer.eos_id)
        tokenizer.save(folder)
        size = sum(torch.Size(real_shape(model, name)).numel() for name in model.state_dict())
        card = model_card(target.name, pretrained, size, context)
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


def model_card(name: str, pretrained: Pretrained, parameters: int, context: int) -> str:
    shape = pretrained.model_config
    facts = {
        "Parameters": f"{parameters:,}",
        "Shape": f"{shape.n_layers} layers of width {shape.dim}, {shape.n_heads} heads",
        "Vocabulary": f"{shape.vocab_size:,} tokens",
        "Context": f"{context:,} tokens",
    }
    if pretrained.checkpoint:
        config, progress = pretrained.config(), pretrained.checkpoint.progress()
        if config.init_from:
            facts["Started from"] = public_name(config.init_from)
        facts["Data"] = public_name(config.datamodule.path or config.datamodule.source)
        facts["Training"] = f"{progress.step:,} steps, {progress.tokens:,} tokens"
        if progress.val_loss is not None:
            facts["Last validation loss"] = f"{progress.val_loss:.4f} nats a token"
    rows = "\n".join(f"| {key} | {value} |" for key, value in facts.items())
    family = "Qwen3" if shape.qk_norm else "Llama"
    return CARD.format(name=name, family=family, version=__version__, rows=rows)


def public_name(source: str) -> str:
    """A Hub id as it is, and of a path only its last part: a card gets published."""
    path = Path(source)
    return source if len(path.parts) == 2 and not path.is_absolute() else path.name
