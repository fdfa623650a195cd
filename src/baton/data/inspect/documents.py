"""Whole documents, for scoring a model."""

import json
from collections.abc import Iterator
from dataclasses import replace

from baton.config.schema import DataConfig
from baton.data.chat.conversations import Conversation
from baton.data.corpus.files import File, find_files
from baton.data.corpus.manifest import CorpusManifest, hub_split, pin_corpus, pins_by_source
from baton.data.corpus.parts import Parts
from baton.data.corpus.splits import find_splits
from baton.data.corpus.text_source import TextSource
from baton.data.sampling.stream import CorpusReader
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.storage.hub import Downloader

Document = str | Conversation


def documents(
    config: DataConfig, tokenizer: Tokenizer, pin: CorpusManifest, split: str
) -> Iterator[Document]:
    """The documents of a run's `validation` (held out or not) or `test` split, in all sources."""
    for name in config.sources():
        yield from source_documents(config, tokenizer, pin, split, name)


def source_documents(
    mixture: DataConfig, tokenizer: Tokenizer, pins: CorpusManifest, split: str, name: str
) -> Iterator[Document]:
    texts = _texts(mixture, tokenizer, pins, split, name)
    return map(json.loads, texts) if mixture.sources()[name].rows == "chat" else texts


def _texts(
    mixture: DataConfig, tokenizer: Tokenizer, pins: CorpusManifest, split: str, name: str
) -> Iterator[str]:
    pin = pins_by_source(pins)[name]
    config = replace(mixture.sources()[name], order=pin["version"])
    path = config.val_path if split == "validation" else config.test_path
    if path:
        yield from _read(find_files(path, config.order), config)
    elif split in pin.get("hub", {}):
        # Through the cache, so that a node with no network can score what training fetched.
        remote = hub_split(config, pin, split)
        downloader = Downloader(config.retry_minutes)
        yield from TextSource(remote, config, tokenizer, downloader).documents()
    elif files := find_splits(config).get(split):
        yield from _read(files, config)
    elif split == "validation":
        pin = pin_corpus(config, tokenizer, pin)
        stream = CorpusReader(config, tokenizer, pin, is_trained_on=mixture.trains_on(name))
        if not isinstance(source := stream.train, TextSource):
            raise _not_text(stream.splits["train"].files[0])
        for block in source.held_out_blocks():
            yield from block.documents
    else:
        whose = f"The source {name}" if name else "The run's data"
        raise InputError(f"{whose} has no {split} split. Name files with --data PATH.")


def documents_at(path: str, config: DataConfig) -> Iterator[Document]:
    """The documents of a file, folder or glob. A text file is one document, whatever it holds."""
    if config.rows == "chat":
        return map(json.loads, _read(find_files(path), config))
    return _read(find_files(path), replace(config, rows="documents"))


def _read(files: list[File], config: DataConfig) -> Iterator[str]:
    if tokens := [file for file in files if file.format == "tokens"]:
        raise _not_text(tokens[0])
    parts = Parts(files, config, Downloader(config.retry_minutes))
    texts = []
    for unit in range(len(parts.units)):
        for part in range(parts.count(unit)):
            for piece in filter(None, parts.pieces(unit, part)):
                texts.append(piece.text)
                if piece.ends_document:
                    yield "".join(texts)
                    texts = []


def _not_text(file: File) -> InputError:
    return InputError(f"{file} holds tokens, and scoring needs text. Name some with --data PATH.")
