"""Special tokens under names that no text has, so that only those which are meant become ids."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import tokenizers

from baton.data.tokenizer.files import Spec


class Markers:
    """An encoder that finds a special token only where `swap` has put its hidden name."""

    def __init__(self, spec: Spec, ids: dict[str, int], salt: str) -> None:
        """`ids` are the special tokens'."""
        self.ids, hidden = ids, hidden_names(ids, salt)
        self._swapped = hidden | {name: token for token, name in hidden.items()}
        self._any, self.hidden_pattern = _any_of(self._swapped), _any_of(hidden.values())
        self._spec, self._hidden, self._salt = spec, hidden, salt

    @cached_property
    def _backend(self) -> Any:
        spec, ids, hidden = self._spec, self.ids, self._hidden
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        # `transformers` also finds those that only have a role, such as `eos_token`.
        added: dict[str, Spec]
        added = {t: {"id": i, "content": t, "special": True} | flags for t, i in ids.items()}
        added |= {token["content"]: token for token in spec["added_tokens"]}
        spec = spec | {"added_tokens": sorted(added.values(), key=lambda token: token["id"])}
        return tokenizers.Tokenizer.from_str(json.dumps(renamed(spec, hidden)))

    def splitting_as(self, parts: Spec) -> "Markers":
        """With another normaliser and pre-tokenizer."""
        return Markers(self._spec | parts, self.ids, self._salt) if parts else self

    def swap(self, text: str) -> str:
        """Each special token becomes its hidden name, and each hidden name the token's letters."""
        return self._any.sub(lambda found: self._swapped[found[0]], text)

    def encode(self, swapped: list[str]) -> list[Any]:
        """Each has `ids`, and `offsets` in characters."""
        return list(self._backend.encode_batch(swapped, add_special_tokens=False))


def hidden_names(tokens: Iterable[str], salt: str) -> dict[str, str]:
    """Between two private-use characters, which JSON and normalisers leave alone."""
    return {token: f"\U000f0000{salt}{number}\U000f0001" for number, token in enumerate(tokens)}


def renamed(spec: Spec, names: dict[str, str]) -> Spec:
    """`spec` with some tokens under other names. Removing them would shift other ids."""
    model = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("byte_fallback"):  # it looks `<0x41>` up by name, so cut that text in two
            cut: Spec = {"type": "Split", "pattern": {"Regex": "(?<=<0)x(?=[0-9A-F]{2}>)"}}
            cut |= {"behavior": "MergedWithNext", "invert": False}
            steps = [spec.get("pre_tokenizer"), cut]
            sequence = {"type": "Sequence", "pretokenizers": [step for step in steps if step]}
            spec = spec | {"pre_tokenizer": sequence}
    else:
        model["vocab"] = {names.get(token, token): i for token, i in model["vocab"].items()}
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        prefix = model.get("continuing_subword_prefix") or ""
        model["merges"] = [
            (a, b) for a, b in pairs if names.keys().isdisjoint((a, b, a + b.removeprefix(prefix)))
        ]
    added = [t | {"content": names.get(t["content"], t["content"])} for t in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
