"""Folders and files as they are published: nothing is misread, and no test text trained on."""

import bz2
import copy
import gzip
import json
import pickle
import re
import struct
from dataclasses import replace

import numpy as np
import pytest
from backports import zstd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baton.config.schema import DataConfig
from baton.data.corpus.manifest import pin_as_configured, pin_corpus
from baton.data.corpus.parts import split_at
from baton.data.corpus.splits import find_splits
from baton.data.formats.readers import Piece
from baton.data.inspect.documents import documents_at
from baton.data.tokenizer import load_tokenizer
from baton.errors import InputError
from tests.data.corpora import digests, file_bytes, files_config, make_texts, opened, take, write

TEXTS = make_texts(60)
BYTES = load_tokenizer("bytes")
IDS = np.random.default_rng(0).integers(0, 257, 3000)


def assert_only_a_new_run_is_refused(config, words, said):
    assert take(config, 1, pin=pin_as_configured(config, load_tokenizer(config.tokenizer)))
    assert words in said.text
    with pytest.raises(InputError, match=re.escape(words)):
        take(config, 1)


def splits_of(folder, names, **keys):
    for name in names.split():
        write(folder / name, b"text")
    found = find_splits(files_config(folder, **keys))
    return {split: " ".join(file.name for file in files) for split, files in found.items()}


@pytest.mark.parametrize(
    ("train", "validation", "test", "unread"),
    [
        ("c4-train.0.json.gz", "c4-validation.0.json.gz", "c4-test.0.json.gz", ""),
        ("a.jsonl b.jsonl", "dev.jsonl", "test_0.jsonl", "README.md LICENSE.txt metadata.json"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw", "README.md"),
        ("a.txt b.txt c.txt d.txt", "val.txt", "test/e.txt", ""),
        ("train/data-0.arrow", "validation/data-0.arrow", "", "dataset_dict.json train/state.json"),
        (
            "train/test_cases.csv trainset.csv",
            "eval.csv val_train.csv",
            "test/training.csv testData.csv",
            "",
        ),
        ("training_data/a.csv", "", "training_data/test.csv", ""),
        ("data/train.0.jsonl.xz", "", "", "README.md"),
        ("README.md contest.md notes.md", "", "", ""),
        ("a.json b.json dev-tools.json possums.txt", "", "", "SHA256SUMS.txt"),
    ],
)
def test_names_say_the_split(tmp_path, train, validation, test, unread):
    expected = {"train": train, "validation": validation, "test": test}
    found = splits_of(tmp_path, " ".join([*expected.values(), unread]))
    assert found == {split: names for split, names in expected.items() if names}


def test_a_note_that_only_sounds_like_a_split_is_trained_on_with_a_warning(tmp_path, said):
    assert splits_of(tmp_path, names := "a.md b.md blood-test.md") == {"train": names}
    assert "blood-test.md is named like test text, and is trained on" in said.text


def test_the_user_may_ask_for_every_file(tmp_path):
    names = "test.jsonl train.jsonl"
    assert splits_of(tmp_path, names, train_split="all") == {"train": names}
    assert splits_of(tmp_path, names, val_split="test")["validation"] == "test.jsonl"
    assert [*find_splits(files_config(tmp_path / "test.jsonl"))] == ["train"]


def test_a_card_beside_an_archive_is_not_the_corpus(tmp_path):
    with pytest.raises(InputError, match=r"data\.7z, which Baton cannot read\. Unpack it"):
        splits_of(tmp_path, "README.md data.7z")


def test_a_run_of_order_1_goes_on_with_the_files_that_it_pinned(tmp_path, said):
    for name in ("README.md", "test.jsonl", "train.jsonl", "more.jsonl.xz"):
        write(tmp_path / name, TEXTS)
    config = files_config(tmp_path)
    pin = pin_corpus(replace(config, order=1), BYTES)
    assert [*pin["local"]["train"]["files"]] == ["README.md", "test.jsonl", "train.jsonl"]
    assert pin_corpus(config, BYTES, pin) == pin and "test.jsonl is named like test" in said.text
    assert digests(config, pin=pin) == digests(replace(config, order=1)) != digests(config)


@pytest.mark.parametrize("source", ["files", "huggingface"])
def test_a_folder_from_save_to_disk(tmp_path, source):
    import datasets

    splits = {"train": TEXTS, "validation": TEXTS[:5]}
    made = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(made).save_to_disk(tmp_path / "arrow")
    for name, texts in splits.items():
        write(tmp_path / "plain" / f"{name}.jsonl", texts)
    arrow, plain = (files_config(tmp_path / name, source=source) for name in ("arrow", "plain"))
    assert digests(arrow) == digests(plain)


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize(
    ("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("zst", long_window)]
)
def test_files_that_were_compressed_in_pieces_or_with_a_long_window(tmp_path, suffix, compress):
    pieces = (compress(file_bytes("a.jsonl", texts)) for texts in (TEXTS[:20], TEXTS[20:]))
    path = write(tmp_path / f"a.jsonl.{suffix}", b"".join(pieces))
    assert list(documents_at(str(path), DataConfig())) == TEXTS


def test_half_an_emoji_is_replaced_and_counted(tmp_path, said):
    lines = (json.dumps({"text": text}) + "\n" for text in [*TEXTS, "cut \ud83d"])
    path = write(tmp_path / "a.jsonl", "".join(lines).encode())
    assert list(documents_at(str(path), DataConfig()))[-1] == "cut \ufffd"
    take(files_config(path), 1)
    assert "Replaced 1 broken characters" in said.text


def test_a_separator_parts_documents_and_a_new_run_without_it_is_refused(
    small_blocks, tmp_path, said
):
    stories = [f"Mole {n} dug.\nIt slept." for n in range(90)]
    path = write(tmp_path / "a.txt", "\r\n<|endoftext|>\r\n".join([*stories, ""]).encode())
    parted = files_config(path, separator="<|endoftext|>")
    assert list(documents_at(str(path), parted)) == stories
    assert not any(ord("<") in batch.tokens for batch in take(parted, 40)) and not said.text
    assert_only_a_new_run_is_refused(
        files_config(path), "datamodule.separator='<|endoftext|>'", said
    )


def test_a_marker_that_is_only_mentioned_stays_text(tmp_path):
    texts = [f'eos{n} = "<|endoftext|>"  # the <|endoftext|> token' for n in range(90)]
    assert ord("<") in take(files_config(write(tmp_path / "a.jsonl", texts)), 1)[0].tokens


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("ab\n", max_size=9), min_size=1), st.sampled_from(["\n\n", "ab", "\nb\n"]))
@example(["\n", "b\n"], "\nb\n")
def test_a_separator_is_found_across_pieces(texts, separator):
    pieces = [Piece(text, n == len(texts)) for n, text in enumerate(texts, 1)]
    found = "".join(p.text + "|" * p.ends_document for p in split_at(separator, pieces))
    expected = [text.strip("\n") for text in "".join(texts).split(separator)]
    assert found == "".join(f"{text}|" for text in expected if text)


@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_file_is_entered_at_lines(as_if_large, tmp_path, suffix, encoding):
    texts = [*TEXTS, "a long line " * 400, *TEXTS]
    content = file_bytes(f"a.{suffix}", texts).decode().replace("\n", "\r\n")
    path = write(tmp_path / f"a.{suffix}", content.encode(encoding))
    expected = texts if suffix == "jsonl" else ["\n".join(texts)]
    assert list(documents_at(str(path), DataConfig())) == expected


def test_a_fault_deep_in_a_large_file_names_its_line(as_if_large, tmp_path):
    path = write(tmp_path / "a.jsonl", file_bytes("a.jsonl", TEXTS) + b"{broken\n")
    with pytest.raises(InputError, match="line 61: broken JSON"):
        take(files_config(path), 200)


def megatron(folder, dtype, code, ids=IDS):
    size = np.dtype(dtype).itemsize
    index = struct.pack(
        "<9sQBQQ2i5q", b"MMIDIDX", 1, code, 2, 3, 1000, 2000, 0, 1000 * size, 0, 1, 2
    )
    write(folder / "web.idx", index)
    return write(folder / "web.bin", ids.astype(dtype).tobytes())


def test_token_files_of_other_tools_agree(tmp_path):
    bare = IDS.astype("<u2").tobytes()
    reference = digests(files_config(write(tmp_path / "bare.bin", bare)))
    for path in (
        megatron(tmp_path / "wide", "<i4", 4),
        megatron(tmp_path / "narrow", "<u2", 8).parent,
        megatron(tmp_path / "matched", "<i8", 5).parent / "*",
        write(tmp_path / "lit.bin", b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(IDS)) + bare),
        write(tmp_path / "olmo.npy", bare),
        write(tmp_path / "datatrove" / "0.ds", bare).parent,
    ):
        assert digests(files_config(path)) == reference
    wide = files_config(write(tmp_path / "wide.bin", IDS.astype("<i8").tobytes()))
    with pytest.raises(InputError, match="token_dtype=int64"):
        digests(wide)
    assert digests(replace(wide, token_dtype="int64")) == reference


def test_wide_ids_that_are_mostly_high_are_not_read_as_two(tmp_path):
    large = copy.copy(BYTES)
    large.vocab_size = 250_000
    path = write(tmp_path / "a.bin", (IDS + 99_000).astype("<i4").tobytes())
    with pytest.raises(InputError, match="token_dtype=uint32"):
        take(files_config(path), 1, tokenizer=large)


@pytest.mark.parametrize("order", [1, 2])
def test_files_that_only_resemble_what_is_refused_are_read(tmp_path, order):
    bases = write(tmp_path / "dna.bin", (IDS % 5).astype("<u2").tobytes())
    for path in (bases, write(tmp_path / "reviews.xlsx.csv", TEXTS)):
        assert take(files_config(path, order=order), 1)


def test_an_index_is_part_of_the_corpus_and_must_fit(tmp_path, said):
    config = files_config(megatron(tmp_path, "<i4", 4, IDS % 256))
    with opened(config) as module:
        module.next_batch()
    assert "--append-eod" in said.text
    write(tmp_path / "web.bin", (tmp_path / "web.bin").read_bytes()[:-8])
    with pytest.raises(InputError, match="3000 tokens in its index"):
        take(config, 1)
    (tmp_path / "web.idx").unlink()
    with pytest.raises(InputError, match=r"web\.idx was removed"):
        pin_corpus(config, BYTES, module.pin)


def test_nanogpts_character_ids_need_a_tokenizer_with_those_ids(tmp_path, said):
    write(tmp_path / "train.bin", (IDS % 3).astype("<u2").tobytes())
    write(tmp_path / "meta.pkl", pickle.dumps({"stoi": {"\n": 0, "a": 1, "b": 2}}))
    assert_only_a_new_run_is_refused(files_config(tmp_path), "datamodule.path=input.txt", said)
    write(tmp_path / "meta.pkl", pickle.dumps({"stoi": {chr(n): n for n in range(3)}}))
    assert take(files_config(tmp_path), 1)


def test_a_tokenizer_that_loses_most_of_the_text_is_refused(tmp_path, said):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "baton": 1}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(["<unk>", "</s>"])
    words.save(name := str(tmp_path / "words.json"))
    config = files_config(write(tmp_path / "a.jsonl", TEXTS), tokenizer=name)
    assert_only_a_new_run_is_refused(config, f"datamodule.tokenizer={name} loses 9", said)
