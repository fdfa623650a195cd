"""What a run's training makes of the settings of the model that it started from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from baton.config.schema import Config
from baton.models.hf.settings import ModelSettings

if TYPE_CHECKING:
    from baton.data.tokenizer import Tokenizer


def run_settings(config: Config, tokenizer: Tokenizer, base: ModelSettings | None) -> ModelSettings:
    """The base's, with a context that holds a sequence, and stopping where training's texts end."""
    data, ends = config.datamodule, [tokenizer.eos_id]
    if data.has_chat:
        from baton.data.chat.template import ChatTemplate

        if (reply_end := ChatTemplate(tokenizer).stop_id) is not None:
            ends.append(reply_end)
    if base is None:
        ids = {} if tokenizer.bos_id is None else {"bos_token_id": tokenizer.bos_id}
        if not config.model.node:  # a model of `transformers` has these in its config
            ids = dict.fromkeys(("bos_token_id", "pad_token_id"), tokenizer.eos_id) | ids
        base = ModelSettings(data.seq_len, generation=ids)
    # A user's network may be built for one length, and take no other.
    is_own = config.model.node and not config.model.is_transformers
    context = data.seq_len if is_own else max(base.context, data.seq_len)
    return base.with_context(context).stopping_at(ends)
