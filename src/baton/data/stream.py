"""A pinned corpus opened for reading: what training and `baton prepare` have in common."""

import numpy as np

from baton.config.schema import DataConfig
from baton.data.blocks import Tokens
from baton.data.corpus import Pin, Split, open_splits
from baton.data.order import Order, Source, front_to_back
from baton.data.text_source import TextSource
from baton.data.token_source import TokenSource
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.hub import Downloader
from baton.threads import Stop

LOOKAHEAD_TOKENS = 2 << 20


def lookahead_batches(config: DataConfig) -> int:
    """How many batches wait ready: enough to hide the making of a window."""
    return max(2, min(256, LOOKAHEAD_TOKENS // (config.batch_size * config.seq_len)))


class Stream:
    def __init__(
        self,
        config: DataConfig,
        seed: int,
        tokenizer: Tokenizer,
        pin: Pin,
        stop: Stop,
        threads: int = 2,
    ) -> None:
        self._config, self._tokenizer, self._stop, self._threads = config, tokenizer, stop, threads
        self.downloader = Downloader(config.retry_minutes, stop)
        self.splits = open_splits(config, pin, stop.check)
        holds_out = "validation" not in self.splits
        self.sources = {
            name: self._open(split, holds_out and name == "train")
            for name, split in self.splits.items()
        }
        self.order = Order(
            self.sources["train"], seed, config.seq_len, config.batch_size, tokenizer.eos_id
        )

    def validation_tokens(self) -> Tokens:
        """End-of-text, then the first `val_tokens` tokens of the validation text."""
        source, wanted = self.sources.get("validation"), self._config.val_tokens
        blocks = self.sources["train"].held_out_tokens()
        if source:
            blocks = (source.tokens([address])[0] for address in front_to_back(source))
        arrays: list[Tokens] = [np.array([self._tokenizer.eos_id], np.uint32)]
        for block in blocks:
            arrays.append(block[:wanted])
            if not (wanted := wanted - len(arrays[-1])):
                break
        if wanted == self._config.val_tokens:
            file = self.splits["validation" if source else "train"].files[0]
            raise InputError(
                f"There is no text to validate on: {file} is empty or too small. "
                "Set datamodule.val_path to files that hold some."
            )
        return np.concatenate(arrays)

    def _open(self, split: Split, holds_out: bool) -> Source:
        tokens = [file for file in split.files if file.format == "tokens"]
        if len(tokens) == len(split.files):
            return TokenSource(tokens, self._config, self._tokenizer, holds_out)
        if tokens:
            text = next(file for file in split.files if file.format != "tokens")
            raise InputError(
                f"{tokens[0]} holds tokens and {text} holds text. Choose one kind with a glob."
            )
        return TextSource(
            split,
            self._config,
            self._tokenizer,
            self.downloader,
            self._stop,
            holds_out,
            self._threads,
        )
