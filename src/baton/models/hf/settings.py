"""A model's context length, stop tokens and sampling defaults, which its fine-tunes inherit.

This module imports no torch.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from baton.config.schema import ModelConfig
from baton.errors import InputError
from baton.models.hf.files import GENERATION_CONFIG, ModelFiles, read_json
from baton.models.hf.llama import read_config, write_rope_scaling
from baton.runs.checkpoints import TRANSFORMERS_CONFIG, Checkpoint

_STOP_KEY = "eos_token_id"
# Models that are older than generation_config.json keep these settings in config.json.
_GENERATION_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "max_length",
    "min_length",
    "num_beams",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "length_penalty",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
)


@dataclass(frozen=True)
class ModelSettings:
    """All that an export states about a model, apart from its weights and its tokenizer."""

    context: int
    # The config.json of the Hugging Face model that this one descends from. Empty if there is none.
    config: dict[str, Any] = field(default_factory=dict)
    # The content of generation_config.json.
    generation: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_files(cls, files: ModelFiles, context: int) -> "ModelSettings":
        """Read a Hugging Face model's settings. Their context length is at least `context`."""
        # A model of text and images keeps the language model's keys in `text_config`.
        text_config = files.config | (files.config.get("text_config") or {})
        generation_file = files.optional(GENERATION_CONFIG)
        if generation_file:
            generation = read_json(generation_file)
        else:
            stated_keys = [key for key in _GENERATION_KEYS if text_config.get(key) is not None]
            generation = {key: text_config[key] for key in stated_keys}
        own_context = text_config.get("max_position_embeddings") or text_config.get("n_positions")
        settings = cls(max(own_context or 0, context), files.config, generation)
        if not all(type(stop_id) is int for stop_id in settings.stop_ids):
            raise InputError(f"The {_STOP_KEY} of {files.name} must be an id or a list of ids.")
        return settings

    @classmethod
    def of_base(cls, checkpoint: Checkpoint) -> "ModelSettings | None":
        """Return the settings of the model that a run started from, if the checkpoint has them."""
        if not checkpoint.base_file.exists():
            return None
        return cls(**read_json(checkpoint.base_file))

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generated text. The files give none, one id, or a list."""
        stated = self.generation.get(_STOP_KEY, self.config.get(_STOP_KEY))
        if stated is None:
            return []
        if isinstance(stated, list):
            return stated
        return [stated]

    def stopping_at(self, ids: Iterable[int]) -> "ModelSettings":
        """Return these settings with `ids` added to the stop tokens, in both configs."""
        new_ids = [stop_id for stop_id in dict.fromkeys(ids) if stop_id not in self.stop_ids]
        if not new_ids:
            return self
        stop_ids = self.stop_ids + new_ids
        stated = {_STOP_KEY: stop_ids[0] if len(stop_ids) == 1 else stop_ids}
        changed = replace(self, generation=self.generation | stated)
        if self.config:
            changed = replace(changed, config=self.config | stated)
        return changed

    def describing(self, gpt: ModelConfig) -> "ModelSettings":
        """Return these settings with the RoPE and the vocabulary of `gpt`, a fine-tune."""
        if gpt.node or not self.config:
            return self
        base, _ = read_config("the base", self.config)
        config = self.config | {"vocab_size": gpt.vocab_size}
        if (base.rope_theta, base.rope_scaling) != (gpt.rope_theta, gpt.rope_scaling):
            config.pop("rope_parameters", None)
            config["rope_theta"] = gpt.rope_theta
            config["rope_scaling"] = write_rope_scaling(gpt.rope_scaling)
        return replace(self, config=config)

    def with_context(self, context: int) -> "ModelSettings":
        """Return these settings with another context length, and with the same RoPE."""
        if context == self.context or not self.config:
            return replace(self, context=context)
        config: dict[str, Any] = self.config | {"max_position_embeddings": context}
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.get(key) or {}
            # Where a scaling states no original length, it takes the context length.
            # State the old length, or the new one would change the rotation.
            if "llama3" in rope.values() or "yarn" in rope.values():
                config[key] = {"original_max_position_embeddings": self.context} | rope
        return replace(self, context=context, config=config)


def config_folder(source: Checkpoint | ModelFiles) -> Path:
    """Return the folder with the config.json of a stored model of `transformers`."""
    if isinstance(source, Checkpoint):
        return source.path / TRANSFORMERS_CONFIG
    return source.weights()[0].parent
