"""The tokenizer: bytes, or any that Hugging Face's `tokenizers` can run."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import xxhash

from baton.errors import InputError
from baton.hub import FetchFailed, Repository

END_OF_TEXT = "<|endoftext|>"
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    """Text to ids and back. It adds no special tokens, and finds none in the text."""

    def __init__(self, spec: dict[str, Any], roles: dict[str, str]) -> None:
        """`spec` is the content of a `tokenizer.json`; `roles` names at least the `eos_token`."""
        eos = roles["eos_token"]
        added = [
            token | {"special": True} if token["content"] == eos else token
            for token in spec.get("added_tokens", [])
        ]
        plain = {"post_processor": None, "padding": None, "truncation": None}
        spec = spec | plain | {"added_tokens": added}
        # Our own serialisation, so that the fingerprint outlives an upgrade of `tokenizers`.
        self._json = json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
        self._roles = roles
        self._is_bytes = spec == _byte_spec()
        self._backend = tokenizers.Tokenizer.from_str(self._json)
        self._backend.encode_special_tokens = True
        vocabulary = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.eos_id: int = vocabulary[eos]
        self.fingerprint: str = xxhash.xxh3_64_hexdigest(f"{self.eos_id} {self._json}".encode())

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode on all cores, without holding the interpreter's lock."""
        if self._is_bytes:
            return [list(text.encode()) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path) -> None:
        """Write the files that `load_tokenizer` and `transformers.AutoTokenizer` read."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._roles,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_text(self._json, encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def load_tokenizer(name: str) -> Tokenizer:
    """Load `bytes`, a folder or a Hub id. A Hub id that was fetched before needs no network."""
    if name == "bytes":
        return Tokenizer(_byte_spec(), {"eos_token": END_OF_TEXT})
    path = Path(name).expanduser()
    if path.is_file() and path.name == "tokenizer.json":
        path = path.parent
    try:
        return _read_folder(path if path.is_dir() else _cached(name) or _fetch(name))
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        raise InputError(f"Cannot load the tokenizer {name}: {error}") from error


def is_at_hand(name: str) -> bool:
    """Whether `load_tokenizer` would need no network."""
    return name == "bytes" or Path(name).expanduser().exists() or _cached(name) is not None


def _cached(name: str) -> Path | None:
    vocabularies = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt")
    return next((path.parent for path in map(Repository(name).cached, vocabularies) if path), None)


def _read_folder(folder: Path) -> Tokenizer:
    settings: dict[str, Any] = {}
    for name in _SETTINGS_FILES:
        if (folder / name).is_file():
            settings |= {key: value for key, value in _read_json(folder / name).items() if value}
    if (folder / "tokenizer.json").is_file():
        spec = _read_json(folder / "tokenizer.json")
    elif any((folder / name).is_file() for name in ("vocab.json", "vocab.txt", "tokenizer.model")):
        from transformers import AutoTokenizer  # Slow, but it converts the older formats.

        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        spec = json.loads(converted.backend_tokenizer.to_str())
        settings |= converted.special_tokens_map
    else:
        raise InputError(f"{folder} holds no tokenizer: there is no tokenizer.json in it.")

    roles = {role: settings[role] for role in _ROLES if role in settings}
    roles = {role: t["content"] if isinstance(t, dict) else t for role, t in roles.items()}
    if "eos_token" not in roles:
        added = {token["content"] for token in spec.get("added_tokens", [])}
        usual = [
            t for t in (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]") if t in added
        ]
        if not usual:
            raise InputError(
                f"The tokenizer in {folder} has no end-of-text token to put between documents. "
                "Name one as `eos_token` in its tokenizer_config.json."
            )
        roles["eos_token"] = usual[0]
    return Tokenizer(spec, roles)


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _fetch(name: str) -> Path:
    """Download the tokenizer, and return its folder in the Hub's cache."""
    repo = Repository(name)
    if not repo.has_valid_name():
        raise InputError(f"The tokenizer {name} is not `bytes`, a folder or a Hub id.")

    def present(*files: str) -> list[str]:
        # Mirrors answer a bare 403 or 404 for a missing file.
        return [file for file in files if repo.has(file, absent=(403, 404))]

    try:
        older = ("config.json", "merges.txt", "vocab.json", "tokenizer.model", "vocab.txt")
        files = ["tokenizer.json"] if repo.has("tokenizer.json") else present(*older)
        if not files:
            raise InputError(f"The Hub repository {name} holds no tokenizer.")
        # The vocabulary comes last: once it is in the cache, the rest is there too.
        paths = [repo.download(file, quiet=True) for file in present(*_SETTINGS_FILES) + files]
        return paths[-1].parent
    except FetchFailed as error:
        if error.status in (401, 403, 404) and not error.from_cdn:
            raise InputError(
                f"The tokenizer {name} is not a folder, and the Hub answers {error.status} for it. "
                "Check the spelling; for a gated or private model, set HF_TOKEN."
            ) from error
        raise InputError(
            f"Cannot reach the Hugging Face Hub for the tokenizer {name} "
            f"({error.status or error}). Run `baton prepare` with the same overrides on a machine "
            "that has a network, or set datamodule.tokenizer to a local folder or to `bytes`."
        ) from error


def _byte_spec() -> dict[str, Any]:
    """A byte-level BPE with no merges, in which a byte's id is its value."""
    # The byte-level alphabet keeps printable bytes, and moves the others up past 255 in order.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    moved = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(moved)): byte for byte in range(256)}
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
        "model": {"type": "BPE", "vocab": vocabulary | {END_OF_TEXT: 256}, "merges": []},
    }
