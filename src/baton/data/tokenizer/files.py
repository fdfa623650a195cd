"""Reads a tokenizer's files, as their trainers save them, into the form of a `tokenizer.json`."""

import json
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from baton.data.tokenizer.settings import (
    NO_FAMILY,
    SETTINGS,
    TOKENS_MAP,
    Roles,
    TokenizerSettings,
    content_of,
    read_json_if_any,
)
from baton.errors import InputError

Spec = dict[str, Any]

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_SAVE_AS_JSON = "Save it with `tokenizer.save('tokenizer.json')`, and give that file."
# What conversions get wrong: white space, case, digits, normalisation and unknown characters.
_PROBE = "The heron  counted 1234 stones,\n\n\tthen ﬁve: café, 走 and \U0001f9a4."


def read_tokenizer(path: Path) -> tuple[Spec, Roles, TokenizerSettings]:
    """Read a file or a folder. The roles name at least the `eos_token`."""
    folder = path if path.is_dir() else path.parent
    settings: dict[str, Any] = {}
    for name in (TOKENS_MAP, SETTINGS):
        settings |= {key: value for key, value in read_json_if_any(folder / name).items() if value}
    spec, named = _read_folder(path, settings) if path.is_dir() else _read_file(path, settings)

    settings |= named
    roles = {role: content_of(settings[role]) for role in _ROLES if role in settings}
    if "eos_token" not in roles:
        added = {token["content"] for token in spec.get("added_tokens", [])}
        if not (usual := [token for token in _USUAL_ENDS if token in added]):
            raise InputError(
                f"The tokenizer {path} has no end-of-text token to put between documents. "
                f"Name one as `eos_token` in {folder / 'tokenizer_config.json'}."
            )
        roles["eos_token"] = usual[0]
    kept = TokenizerSettings.read(folder)
    is_standard = path in (folder, standard := folder / "tokenizer.json") and standard.is_file()
    if not is_standard:  # its class might convert the files in another way
        kept = kept.with_options(NO_FAMILY)
    return spec, roles, kept


def adding_first(token: str, token_id: int) -> Spec:
    """A post-processor that puts this token before each text."""
    first, a, b = (
        {kind: {"id": name, "type_id": 0}}
        for kind, name in (("SpecialToken", token), ("Sequence", "A"), ("Sequence", "B"))
    )
    return {
        "type": "TemplateProcessing",
        "single": [first, a],
        "pair": [first, a, first, b],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def _read_folder(folder: Path, settings: dict[str, Any]) -> tuple[Spec, Roles]:
    if (folder / "tokenizer.json").is_file():
        return _read_file(folder / "tokenizer.json", settings)
    if settings.get("tokenizer_class") not in GENERIC_CLASSES or (folder / "config.json").is_file():
        if (folder / "vocab.json").is_file() or (folder / "vocab.txt").is_file():
            return _convert(folder)
        if (model := folder / "tokenizer.model").is_file():
            trainer = _open_sentencepiece(model)
            # A family's class puts its own normalisation in place of the model's.
            if _agrees((found := _convert(folder))[0], trainer):
                return found
    for pattern in ("tokenizer.model", "*.model", "*vocab.json", "*vocab.txt", "*.tiktoken"):
        if len(files := sorted(folder.glob(pattern))) > 1:
            names = ", ".join(file.name for file in files)
            raise InputError(f"{folder} holds several tokenizers ({names}): name the file.")
        if files:
            return _read_file(files[0], settings)
    raise InputError(
        f"{folder} holds no tokenizer: there is no tokenizer.json, vocab.json or SentencePiece "
        ".model in it. If the file has another name, give the file."
    )


def _read_file(path: Path, settings: dict[str, Any]) -> tuple[Spec, Roles]:
    if path.suffix in (".model", ".tiktoken"):
        return _read_sentencepiece(path, settings)
    if path.suffix == ".txt":
        raise InputError(f"{path} does not say how to split text into words. {_SAVE_AS_JSON}")
    if isinstance((content := _read_json(path)).get("model"), dict):
        return content, {}
    merges = path.with_name(path.name.replace("vocab.json", "merges.txt"))
    if merges != path and merges.is_file():
        return _read_pair(path, merges, settings), {}
    raise InputError(
        f"{path} is neither a `tokenizers` file nor a vocab.json with a merges.txt beside it. "
        + _SAVE_AS_JSON
    )


def _read_pair(vocab_file: Path, merges_file: Path, settings: dict[str, Any]) -> Spec:
    """The pair has no settings, so only GPT-2's kind can be told from its contents."""
    vocabulary, merges = tokenizers.models.BPE.read_file(str(vocab_file), str(merges_file))
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ordinary = alphabet | {left + right for left, right in merges}
    if not {part for merge in merges for part in merge} <= ordinary <= vocabulary.keys():
        raise InputError(
            f"{vocab_file} is not a byte-level BPE with all 256 bytes, and does not say how else "
            f"to split text. {_SAVE_AS_JSON}"
        )
    tokenizer = tokenizers.ByteLevelBPETokenizer(vocabulary, merges)
    tokenizer.add_special_tokens(sorted(vocabulary.keys() - ordinary))
    spec = dict(json.loads(tokenizer.to_str()))
    if settings.get("add_bos_token") and (bos := content_of(settings.get("bos_token"))):
        spec["post_processor"] = adding_first(bos, vocabulary[bos])
    return spec


def _read_sentencepiece(path: Path, settings: dict[str, Any]) -> tuple[Spec, Roles]:
    trainer = _open_sentencepiece(path)
    # With no family to go by, `transformers` follows the model's own settings.
    own = {key: settings[key] for key in settings.keys() - {"tokenizer_class", "auto_map"}}
    with TemporaryDirectory() as folder:
        shutil.copyfile(path, Path(folder, "tokenizer.model"))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(own))
        spec, roles = _convert(Path(folder))
    if not _agrees(spec, trainer):
        raise InputError(
            f"Baton cannot reproduce the ids of the SentencePiece model {path}. Train a unigram or "
            "bpe model (with normalization_rule_name=identity if it has white space among its "
            "user_defined_symbols), or use `tokenizers`."
        )
    return spec, roles


def _open_sentencepiece(path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", content := path.read_bytes()):
        raise InputError(
            f"{path} is a tiktoken file, which lacks the pattern that splits text and the special "
            "tokens. Give the model's tokenizer.json, or make one with "
            "`transformers.integrations.tiktoken.convert_tiktoken_to_fast`."
        )
    try:
        return SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} ({len(content):,} bytes) is no SentencePiece model.") from error


def _agrees(spec: Spec, trainer: Any) -> bool:
    """Whether the conversion gives SentencePiece's ids, also around the user's own symbols."""
    special = {token["id"] for token in spec["added_tokens"] if token["special"]}
    symbols = [
        trainer.id_to_piece(i).replace("▁", " ")
        for i in range(len(trainer))
        if trainer.get_score(i) == 0
        and not (i in special or trainer.is_control(i) or trainer.is_unknown(i))
        and not trainer.is_byte(i)
    ]
    converted = tokenizers.Tokenizer.from_str(json.dumps(spec))
    # Sorted, since rounding decides between Unigram's equally likely `=`, `==` and `==`, `=`.
    return all(
        sorted(converted.encode(text, add_special_tokens=False).ids) == sorted(trainer.encode(text))
        for text in (_PROBE, *(f"a{symbol}b" for symbol in symbols))
    )


def _convert(folder: Path) -> tuple[Spec, Roles]:
    from transformers import AutoTokenizer  # Slow, but it converts the older formats.

    converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return json.loads(converted.backend_tokenizer.to_str()), converted.special_tokens_map


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
