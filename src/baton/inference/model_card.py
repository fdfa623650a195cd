"""The README.md of an export."""

import html
import re
from pathlib import Path

from baton import __version__
from baton.config.parse import teacher_of
from baton.config.schema import AdapterConfig
from baton.data.tokenizer import Tokenizer
from baton.inference.pretrained import Pretrained
from baton.models.hf import code
from baton.models.hf.files import ModelFiles
from baton.models.hf.settings import ModelSettings
from baton.runs.log import printable
from baton.storage.export_record import SIGNATURE

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
# What Markdown would take for markup. Inside a word, it leaves underscores alone.
_MARKUP = re.compile(r"[\\`*\[\]|#~$]|\b_+|_+\b")

CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [baton]
{base_model}---

# {title}

A causal language model with the {family} architecture, {signature} {version}.

| | |
|---|---|
{rows}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained({name!r}{trust})
tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})
{chat}```
"""
CHAT = """
messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=100)[0]))
"""
ADAPTER_CARD = """\
---
library_name: peft
pipeline_tag: text-generation
tags: [baton, lora]
{base_model}---

# {title}

A LoRA adapter for a causal language model, {signature} {version}.

| | |
|---|---|
{rows}

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base = AutoModelForCausalLM.from_pretrained({base!r}){remark}
model = PeftModel.from_pretrained(base, {name!r})
tokenizer = AutoTokenizer.from_pretrained({name!r})
```
"""


def model_card(
    name: str,
    family: str,
    parameters: int,
    models: list[Pretrained],
    tokenizer: Tokenizer,
    settings: ModelSettings,
    *,
    is_raw: bool = False,
) -> str:
    """Return the card of one model, or of the mean of several `models`."""
    shape = models[0].model_config
    facts = {"Parameters": f"{parameters:,}"}
    if shape.is_stock:
        facts["Shape"] = f"{shape.n_layers} layers of width {shape.dim}, {shape.n_heads} heads"
        facts["Vocabulary"] = f"{shape.vocab_size:,} tokens"
    facts["Context"] = f"{settings.context:,} tokens"
    if tokenizer.bos_id is not None:
        facts["Beginning of text"] = _shown(tokenizer, [tokenizer.bos_id])
    facts["Stop tokens"] = _shown(tokenizer, settings.stop_ids) or "none"
    facts["Chat template"] = "yes" if tokenizer.chat_template else "none"
    if len(models) > 1:  # no one model's training or loss is that of the mean
        facts["Mean of"] = ", ".join(_text(_name_of(model)) for model in models)
    elif models[0].checkpoint:
        facts |= _training(models[0], is_raw)
    else:
        facts["Copy of"] = _text(_name_of(models[0]))
    return CARD.format(
        name=name,
        title=_text(name),
        signature=SIGNATURE,
        family=family,
        version=__version__,
        trust=", trust_remote_code=True" if family == code.ARCHITECTURE else "",
        rows=_rows(facts),
        base_model=_base_model(models),
        chat=CHAT if tokenizer.chat_template else "",
    )


def adapter_card(name: str, model: Pretrained) -> str:
    """Return the card of a run's adapter alone."""
    base = public_name(model.config().init_from or "")
    return ADAPTER_CARD.format(
        name=name,
        title=_text(name),
        signature=SIGNATURE,
        version=__version__,
        rows=_rows(_training(model)),
        base=base,
        remark="" if _HUB_ID.fullmatch(base) else "  # its Hugging Face folder",
        base_model=_base_model([model]),
    )


def _training(model: Pretrained, is_raw: bool = False) -> dict[str, str]:
    """Describe how a checkpoint was trained."""
    assert model.checkpoint
    config, progress = model.config(), model.checkpoint.progress()
    facts = {}
    if config.init_from:
        facts["Started from"] = _text(public_name(config.init_from))
    if config.adapter.name:
        facts["Adapter"] = _adapter(config.adapter)
    teacher = teacher_of(config)
    if teacher:
        facts["Distilled from"] = _text(public_name(teacher))
    if config.branch.parent:
        parent = _text(Path(config.branch.parent).name)
        facts["Branch of"] = f"{parent}, after its step {config.branch.step:,}"
    data = config.datamodule
    corpora = (public_name(each.path or each.source) for each in data.corpora().values())
    facts["Data"] = _text(data.node["_target_"] if data.node else ", ".join(corpora))
    facts["Sequence length in training"] = f"{data.seq_len:,} tokens"
    facts["Training"] = f"{progress.step:,} steps"
    if progress.module.tokens:
        facts["Training"] += f", {progress.module.tokens:,} tokens"
    if progress.averaged_weights and is_raw:  # the validation loss is that of the average
        return facts | {"Weights": "the last step's, and not their average"}
    if progress.averaged_weights:
        facts["Weights"] = "averaged over the training steps"
    if progress.val_loss is not None:
        facts["Last validation loss"] = f"{progress.val_loss:.4f}"
        if not config.objective or teacher:  # another objective validates in its own units
            facts["Last validation loss"] += " nats a token"
    return facts


def _adapter(adapter: AdapterConfig) -> str:
    words = ["DoRA" if adapter.dora else "LoRA", f"rank {adapter.rank}", f"alpha {adapter.alpha:g}"]
    if adapter.rslora:
        words.append("rank-stabilised")
    return ", ".join(words)


def _name_of(model: Pretrained) -> str:
    """Name a model by its Hub id, its folder, or its run and step."""
    source = model.source
    if isinstance(source, ModelFiles):
        return source.name if source.on_hub else Path(source.name).resolve().name
    run = Path(model.config().run_dir or "").name
    return f"{run} at step {source.progress().step}"


def _base_model(models: list[Pretrained]) -> str:
    """Return the card's line of metadata, if all of the models started from one on the Hub."""
    base, *others = {public_name(model.config().init_from or "") for model in models}
    return f"base_model: {base}\n" if _HUB_ID.fullmatch(base) and not others else ""


def _rows(facts: dict[str, str]) -> str:
    return "\n".join(f"| {key} | {value} |" for key, value in facts.items())


def _text(name: str) -> str:
    """Spell a name so that Markdown shows it as it is, on one line."""
    escaped = _MARKUP.sub(lambda match: "\\" + "\\".join(match[0]), printable(name))
    return html.escape(escaped, quote=False)


def _shown(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Spell tokens for a table's cell. A config may name ids that the tokenizer lacks."""
    known = (each for each in ids if 0 <= each < tokenizer.vocab_size)
    cells = []
    for token in (tokenizer.decode([each]) for each in known):
        if "`" in token:  # which would end a span of code
            cells.append(_text(token))
        else:
            cells.append(f"`{printable(token)}`".replace("|", r"\|"))
    return ", ".join(cells)


def public_name(source: str) -> str:
    """Return a Hub id as it is, but of a path only its last part, since a card gets published."""
    return source if _HUB_ID.fullmatch(source) else Path(source).name
