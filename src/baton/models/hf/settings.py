"""What a model has besides its weights and tokenizer, and hands on to its fine-tunes. No torch."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from baton.errors import InputError
from baton.models.hf.files import GENERATION_CONFIG, ModelFiles, read_json
from baton.runs.checkpoints import Checkpoint

_STOP = "eos_token_id"
# Models from before generation_config.json have these in config.json.
_ONCE_IN_CONFIG = (
    *("bos_token_id", _STOP, "pad_token_id", "max_length", "min_length", "num_beams", "do_sample"),
    *("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("length_penalty", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)


@dataclass(frozen=True)
class ModelSettings:
    context: int
    # The config.json of the Hugging Face model that it descends from, if it does.
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)  # as in generation_config.json

    @classmethod
    def of_files(cls, files: ModelFiles, context: int) -> "ModelSettings":
        """`context` applies where the config states none."""
        config, path = files.config, files.optional(GENERATION_CONFIG)
        text = config | (config.get("text_config") or {})
        older = {key: text[key] for key in _ONCE_IN_CONFIG if text.get(key) is not None}
        stated = text.get("max_position_embeddings") or text.get("n_positions") or 0
        settings = cls(max(stated, context), config, read_json(path) if path else older)
        if not all(type(each) is int for each in settings.stop_ids):
            raise InputError(f"The {_STOP} of {files.name} must be an id or a list of ids.")
        return settings

    @classmethod
    def of_base(cls, checkpoint: Checkpoint) -> "ModelSettings | None":
        """Those of the model that its run started from. Earlier releases stored none."""
        path = checkpoint.base_file
        return cls(**read_json(path)) if path.exists() else None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @property
    def stop_ids(self) -> list[int]:
        return _listed(self.generation.get(_STOP, self.config.get(_STOP)))

    def stopping_at(self, ids: Iterable[int]) -> "ModelSettings":
        """With these among its stop tokens."""
        if not (new := [each for each in dict.fromkeys(ids) if each not in self.stop_ids]):
            return self
        stops = [*self.stop_ids, *new]
        stated = {_STOP: stops if stops[1:] else stops[0]}
        config = self.config and self.config | stated
        return replace(self, config=config, generation=self.generation | stated)

    def with_context(self, context: int) -> "ModelSettings":
        if context == self.context or not self.config:
            return replace(self, context=context)
        config: dict[str, Any] = self.config | {"max_position_embeddings": context}
        for key in ("rope_scaling", "rope_parameters"):
            # Left out, this follows the context, and would change the rotation.
            if (rope := config.get(key)) and "llama3" in rope.values():
                config[key] = {"original_max_position_embeddings": self.context} | rope
        return replace(self, context=context, config=config)


def _listed(ids: Any) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
