"""What a few places in a corpus say of the whole: its size, and what looks like a mistake."""

import json
import logging
from dataclasses import asdict, dataclass, field

from baton.config.schema import DataConfig
from baton.data.chat.packing import conversations_in
from baton.data.chat.template import warn_of_omitted
from baton.data.corpus.blocks import DocumentBlock
from baton.data.corpus.encoders import ChatEncoder
from baton.data.corpus.source import Source, evenly_spaced, total_chars
from baton.data.corpus.text_source import TextSource
from baton.data.corpus.token_source import CHARS_A_TOKEN
from baton.data.notes import say_once
from baton.data.tokenizer import Tokenizer, warn_if_lossy

_SAMPLE_CHARS = 64 << 10
_END_MARKERS = ("<|endoftext|>", "<|end_of_text|>")


@dataclass
class Survey:
    chars: int
    tokens: int
    lost_share: float = 0.0  # Of the text, by the tokenizer.
    marker: str | None = None  # One that seems to part its documents.
    special: str | None = None  # Another special token that it spells, as a template's text does.
    omitted: list[str] = field(default_factory=list)  # Roles that the chat template leaves out.


def survey(
    source: Source, config: DataConfig, tokenizer: Tokenizer, places: int, prefix: str
) -> Survey:
    """It also warns. `prefix` is that of the corpus's keys."""
    encoder = source.encoder if isinstance(source, TextSource) else None
    key = f"survey/{encoder.key if encoder else tokenizer.cache_key}"
    key += f"/{config.seq_len}" if config.rows == "chat" else ""

    def make() -> bytes:
        return json.dumps(asdict(_look(source, config, tokenizer, places))).encode()

    found = Survey(**json.loads(source.remember(key, make)))
    warn_if_lossy(config.tokenizer, found.lost_share)
    whose = "The text" if prefix == "datamodule" else f"The text of {prefix}"
    spelt = f"{whose} holds {found.special or found.marker}, which the model will learn to spell."
    as_ids = f"read it as the special token, add {prefix}.special_tokens=true."
    if found.special:
        say_once(logging.WARNING, f"{spelt} To {as_ids}")
    elif found.marker:
        parting = f"If it parts documents, add \"{prefix}.separator='{found.marker}'\"."
        is_special = found.marker in tokenizer.markers.ids
        say_once(logging.WARNING, f"{spelt} {parting}" + f" Or to {as_ids}" * is_special)
    for role in found.omitted:  # again, since cached tokens are not made again
        warn_of_omitted(role)
    if isinstance(encoder, ChatEncoder) and encoder.template.stop_id is None:
        say_once(
            logging.WARNING,
            "The chat template ends a reply with no special token, so the model will not learn to "
            "stop. Have it write `eos_token` there.",
        )
    return found


def _look(source: Source, config: DataConfig, tokenizer: Tokenizer, count: int) -> Survey:
    places = evenly_spaced(source, count)
    chars = total_chars(source, places)
    if not isinstance(source, TextSource):
        return Survey(chars, chars // CHARS_A_TOKEN)
    texts, tokens = list[str](), 0
    for address in dict.fromkeys(p for p in places if source.part_sizes(p[0])):
        if source.block_chars(address):
            sample, room = [], _SAMPLE_CHARS
            for text in source.text(address).documents:
                sample += [text if source.is_chat else text[:room]] if room > 0 else []
                room -= len(text)
            ids = source.tokenize(DocumentBlock(sample), address)
            parts = (
                [c[: config.seq_len] for c in conversations_in(ids)] if source.is_chat else [ids]
            )
            texts, tokens = texts + sample, tokens + sum(map(len, parts))
    found = Survey(chars, chars * tokens // max(1, sum(map(len, texts))))
    if isinstance(source.encoder, ChatEncoder):
        found.omitted = sorted(source.encoder.template.omitted)
        said = [each["content"] for text in texts for each in json.loads(text)["messages"]]
        found.lost_share = tokenizer.lost_share(said)
        return found
    found.lost_share, joined = tokenizer.lost_share(texts), "".join(texts)
    specials, ends = tokenizer.markers.ids.keys(), {*_END_MARKERS, tokenizer.roles["eos_token"]}
    spelled = sorted(ends - specials if config.special_tokens else ends | specials)
    for marker in sorted(filter(joined.__contains__, spelled), key=joined.count):
        if joined.count(marker) > max(2, len(texts) // (2 if marker in ends else 50)):
            setattr(found, "marker" if marker in ends else "special", marker)
    return found
