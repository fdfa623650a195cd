"""The tokenizer: bytes, or any that Hugging Face's `tokenizers` can run."""

import copy
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from baton.data.tokenizer.files import (
    END_OF_TEXT,
    GENERIC_CLASSES,
    Spec,
    adding_first,
    read_tokenizer,
)
from baton.data.tokenizer.hub import cached_folder, hub_folder
from baton.data.tokenizer.markers import Markers, hidden_names, renamed
from baton.data.tokenizer.settings import Roles, TokenizerSettings
from baton.errors import InputError

log = logging.getLogger(__name__)

# From this share of lost text on, the user is told.
NOTABLE_LOSS = 0.005
# The parts of a `tokenizer.json` that are saved again, but play no part in Baton's ids.
_FINISHING = ("post_processor", "padding", "truncation")
_SPLITTING_OPTIONS = ("tokenizer_class", "legacy", "add_prefix_space", "do_lower_case")
_FALLBACK = re.compile("<0x[0-9A-F]{2}>")


class Tokenizer:
    """Text to ids and back. It adds no special tokens, and finds none unless asked to."""

    finds_specials = False

    def __init__(self, spec: Spec, roles: Roles, settings: TokenizerSettings | None = None) -> None:
        """`spec` is the content of a `tokenizer.json`; `roles` names at least the `eos_token`."""
        eos = roles["eos_token"]
        added = [
            token | {"special": True} if token["content"] == eos else token
            for token in spec.get("added_tokens", [])
        ]
        self._settings = settings or TokenizerSettings()
        self._finishing = {part: spec[part] for part in _FINISHING if spec.get(part)}
        spec = spec | dict.fromkeys(_FINISHING) | {"added_tokens": added}
        # Our own serialisation, so that the fingerprint outlives an upgrade of `tokenizers`.
        self._json = json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
        self.roles = roles
        self._is_bytes = spec == _byte_spec()
        self._backend = _backend(self._json)
        vocabulary = self._backend.get_vocab()
        if eos not in vocabulary:
            raise ValueError(f"its `eos_token`, {eos}, is not in its vocabulary.")
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.eos_id: int = vocabulary[eos]
        self.fingerprint: str = xxhash.xxh3_64_hexdigest(f"{self.eos_id} {self._json}".encode())
        # None unless the model expects one before a text.
        self.bos_id = _added_first(self._finishing.get("post_processor"))
        model = spec["model"]
        self._unk_id = model.get("unk_id", vocabulary.get(model.get("unk_token")))
        # The stored spec stays as it is: runs are tied to its fingerprint.
        self._encoder = self._backend
        self.cache_key: str = self.fingerprint  # names the ids that `encode` gives
        if spelled := self._spelled_specials(spec, vocabulary):
            hidden = renamed(spec, hidden_names(spelled, self.fingerprint))
            self._encoder = _backend(json.dumps(hidden))
            self.cache_key = xxhash.xxh3_64_hexdigest(f"{self.fingerprint} {spelled}".encode())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A backend's copy forgets this.
        self._backend.encode_special_tokens = self._encoder.encode_special_tokens = True

    @cached_property
    def markers(self) -> Markers:
        """For text in which special tokens are meant as such."""
        spec, vocabulary = json.loads(self._json), self._backend.get_vocab()
        ids = {token: vocabulary[token] for token in self._specials(spec, vocabulary)}
        return Markers(spec, ids, self.fingerprint)

    @cached_property
    def chat_splitting(self) -> Spec:
        """How `apply_chat_template` splits text: a family's class overrides `tokenizer.json`."""
        if self._settings.options.get("tokenizer_class") in GENERIC_CLASSES:
            return {}
        if not (backend := getattr(self.as_exported(), "backend_tokenizer", None)):
            return {}
        theirs = json.loads(backend.to_str())
        return {part: theirs[part] for part in ("normalizer", "pre_tokenizer")}

    @cached_property
    def chat_markers(self) -> Markers:
        return self.markers.splitting_as(self.chat_splitting)

    def with_chat_splitting(self, parts: Spec) -> "Tokenizer":
        """A run pins it, since another version of `transformers` may split differently."""
        changed = copy.copy(self)
        changed.chat_splitting, changed.chat_markers = parts, self.markers.splitting_as(parts)
        return changed

    def as_exported(self) -> Any:
        """What `AutoTokenizer` makes of an export. It adds and finds special tokens."""
        from transformers import AutoTokenizer

        with TemporaryDirectory() as folder:
            self.save(Path(folder))
            return AutoTokenizer.from_pretrained(folder)

    @property
    def chat_template(self) -> str | None:
        return self._settings.chat_templates.get("default")

    def with_chat_template(self, template: str) -> "Tokenizer":
        templates = self._settings.chat_templates | {"default": template}
        return self._with(replace(self._settings, chat_templates=templates))

    def with_room_for(self, context: int) -> "Tokenizer":
        """With a `model_max_length`, if it has one, that cuts off no text of this length."""
        if (self._settings.options.get("model_max_length") or context) >= context:
            return self
        return self._with(self._settings.with_options({"model_max_length": context}))

    def finding_specials(self, finds: bool) -> "Tokenizer":
        changed = copy.copy(self)
        changed.finds_specials = finds
        return changed

    def for_new_model(self, keeps_bos: bool = True, keeps_family: bool = False) -> "Tokenizer":
        """Without the limits and the closing tokens of the model that it was made for."""
        settings = TokenizerSettings(chat_templates=self._settings.chat_templates)
        if keeps_family and self.chat_splitting:  # which also goes by these options
            options = self._settings.options.items()
            settings = settings.with_options({k: v for k, v in options if k in _SPLITTING_OPTIONS})
        changed = self._with(settings)
        changed._finishing, changed.bos_id = {}, self.bos_id if keeps_bos else None
        if changed.bos_id is not None:
            first = adding_first(self._backend.id_to_token(changed.bos_id), changed.bos_id)
            changed._finishing["post_processor"] = first
        return changed

    def _with(self, settings: TokenizerSettings) -> "Tokenizer":
        changed = copy.copy(self)
        changed._settings = settings
        return changed

    def _specials(self, spec: Spec, vocabulary: dict[str, int]) -> list[str]:
        added = [token["content"] for token in spec["added_tokens"] if token["special"]]
        # Text needs its single characters and its fallback bytes, whatever role they also have.
        return sorted(
            token
            for token in {*added, *self.roles.values()}
            if token in vocabulary and not re.fullmatch(r"(?s).|<0x..>", token)
        )

    def _spelled_specials(self, spec: Spec, vocabulary: dict[str, int]) -> list[str]:
        """The special tokens that the model itself would find in a text."""
        special = self._specials(spec, vocabulary)
        if isinstance(spec["model"]["vocab"], list):  # Unigram finds any piece, given a context
            pieces = {piece for piece, _ in spec["model"]["vocab"]}
            return [token for token in special if token in pieces]
        return [
            token
            for token in special
            if token in spec["model"]["vocab"]
            and vocabulary[token] != self._unk_id
            and vocabulary[token] in self._backend.encode(f"{token} a {token}").ids
        ]

    def as_release_1(self) -> "Tokenizer":
        """With the ids that release 1 gave, in which some models found special tokens in text."""
        if self.cache_key == self.fingerprint:
            return self
        old = copy.copy(self)
        old._encoder, old.cache_key = self._backend, self.fingerprint
        return old

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_document(self, text: str) -> list[int]:
        """With BOS first, if the model expects it."""
        ids = self.encode(text)
        return [self.bos_id, *ids] if self.bos_id is not None and self.lacks_bos(ids) else ids

    def lacks_bos(self, ids: Sequence[int] | NDArray[Any]) -> bool:
        return self.bos_id is not None and not (self.finds_specials and self.bos_id in ids[:1])

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode on all cores, without holding the interpreter's lock."""
        if self.finds_specials:
            return [each.ids for each in self.markers.encode([*map(self.markers.swap, texts)])]
        if self._is_bytes:
            return [list(text.encode()) for text in texts]
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_arrays(self, texts: list[str]) -> list[NDArray[np.unsignedinteger[Any]]]:
        """The ids of `encode_batch`. Those of `bytes` are read-only, and of type uint8."""
        if self._is_bytes and not self.finds_specials:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return [np.array(ids, np.uint32) for ids in self.encode_batch(texts)]

    def lost_share(self, texts: list[str]) -> float:
        """The share of the texts' bytes, in characters that decoding does not bring back."""
        if self._is_bytes:
            return 0.0
        decoder = self._backend.decoder or _implied_decoder(self._backend)
        lost = 0
        for text, ids in zip(texts, self.encode_batch(texts), strict=True):
            back = decoder.decode([self._backend.id_to_token(i) for i in ids if i != self._unk_id])
            if text not in back:
                missing = _characters(text) - _characters(back)
                lost += sum(len(char.encode()) * count for char, count in missing.items())
        return min(1.0, lost / max(1, sum(len(text.encode()) for text in texts)))

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def spell(self, ids: list[int]) -> bytes:
        """A piece of a text. Unlike `decode`, it keeps a leading space and half a character."""
        decoder = self._backend.decoder or _implied_decoder(self._backend)
        tokens = [self._backend.id_to_token(i) or "\ufffd" for i in ids]
        if "ByteLevel" in str(decoder):
            values = _byte_alphabet()
            return b"".join(
                bytes(map(values.__getitem__, token))
                if values.keys() >= set(token)
                else token.encode()
                for token in tokens
            )
        return b"".join(
            bytes(int(token[3:5], 16) for token in run)
            if are_bytes
            else decoder.decode(["a", *run])[1:].encode()
            for are_bytes, run in groupby(tokens, lambda token: bool(_FALLBACK.fullmatch(token)))
        )

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer` and `transformers.AutoTokenizer` read."""
        text = self._json
        for part, value in self._finishing.items():  # parsing it all again would hold up each save
            text = text.replace(f'"{part}":null', f'"{part}":{json.dumps(value)}', 1)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(text, encoding="utf-8")
        self._settings.with_options(self.roles).write(folder)


def load_tokenizer(name: str) -> Tokenizer:
    """Load `bytes`, a file, a folder or a Hub id. One that was fetched before needs no network."""
    if name == "bytes":
        return Tokenizer(_byte_spec(), {"eos_token": END_OF_TEXT})
    path = Path(name).expanduser()
    try:
        return Tokenizer(*read_tokenizer(path if path.exists() else hub_folder(name)))
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        raise InputError(f"Cannot load the tokenizer {name}: {error}") from error


def is_at_hand(name: str) -> bool:
    """Whether `load_tokenizer` would need no network."""
    return name == "bytes" or Path(name).expanduser().exists() or cached_folder(name) is not None


def warn_if_lossy(name: str, share: float) -> None:
    if share >= NOTABLE_LOSS:
        log.warning(
            "The tokenizer %s loses %.1f%% of the text: it has no token for some characters, or "
            "drops or folds them. The model never sees those. A byte-level tokenizer loses none.",
            name,
            100 * share,
        )


def _backend(serialised: str) -> Any:
    backend = tokenizers.Tokenizer.from_str(serialised)
    backend.encode_special_tokens = True
    return backend


def _added_first(post_processor: Spec | None) -> int | None:
    """Tried on a vocabulary of one word, which is quick to load."""
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    trial = _backend(json.dumps({"model": model, "post_processor": post_processor})).encode("a")
    return int(trial.ids[0]) if trial.special_tokens_mask[0] else None


def _implied_decoder(backend: Any) -> Any:
    """For a tokenizer that was saved with none, though its tokens spell the text all the same."""
    decoders = tokenizers.decoders
    if "ByteLevel" in str(backend.pre_tokenizer):
        return decoders.ByteLevel()
    return decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])


def _characters(text: str) -> Counter[str]:
    return Counter(unicodedata.normalize("NFKC", text))


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokens keep printable bytes, and move the others up past 255 in order."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    moved = iter(range(256, 512))
    return {chr(byte if byte in printable else next(moved)): byte for byte in range(256)}


def _byte_spec() -> dict[str, Any]:
    """A byte-level BPE with no merges, in which a byte's id is its value."""
    byte_level = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": 256, "content": END_OF_TEXT, **flags, "special": True}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": _byte_alphabet() | {END_OF_TEXT: 256}, "merges": []},
    }
