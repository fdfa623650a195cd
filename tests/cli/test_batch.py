# ruff: noqa: F811 (fixtures of another folder are imported, and then named as arguments)
import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from lightning.pytorch import Callback

from baton.data.corpus import manifest
from baton.data.inspect import origins
from baton.data.tokenizer import load_tokenizer
from tests.data.chats import save_tokenizer, write_chats
from tests.data.conftest import as_if_large, cache_dir, small_blocks, stand_in  # noqa: F401
from tests.data.corpora import write
from tests.hub_stand_in import parquet_bytes
from tests.support import (
    RUN_PY,
    column,
    environment,
    gates,
    run_process,
    started,
    wait_for,
)

ALPHABETS = ["abc", "def", "ghi", "jkl", "mno", "pqr"]
EOS = 256


class Witness(Callback):
    """Writes down each batch as the model gets it."""

    def on_train_batch_start(self, trainer, module, batch, index):
        seen = {"tokens": batch.inputs.tolist(), "targets": batch.targets.tolist()}
        seen["positions"] = batch.positions is not None and batch.positions.tolist()
        with Path("seen.jsonl").open("a") as file:
            print(json.dumps(seen | {"sources": batch.sources}), file=file)


@pytest.fixture
def train(baton, workdir):
    """Trains `run`, and returns what each step saw."""

    def call(*overrides, steps=2):
        result = baton(
            *("experiment=debug", "run_dir=run", f"trainer.max_steps={steps}"),
            *("datamodule.seq_len=48", "datamodule.batch_size=16", "datamodule.val_tokens=128"),
            *("trainer.sample_tokens=0", "checkpoint.every_n_steps=5", "checkpoint.keep_last=2"),
            f"+callbacks.witness={{_target_:{__name__}.Witness}}",
            *overrides,
        )
        assert result.code == 0, result.err
        return [*map(json.loads, Path("seen.jsonl").read_text().splitlines())]

    return call


@pytest.fixture
def shown(baton):
    def call(step, *more, run="run"):
        result = baton("batch", run, "--step", step, "--json", *more)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return call


def texts_of(letters, count=30):
    rng = random.Random(letters)
    return ["".join(rng.choices(letters, k=rng.randint(1, 90))) for _ in range(count)]


def files(*overrides):
    return ["datamodule=files", "datamodule.path=corpus", *overrides]


def write_each(*suffixes, count=30):
    """A file's name begins with the only letters that it has."""
    for number, letters in enumerate(ALPHABETS):
        path = Path("corpus", letters + suffixes[number % len(suffixes)])
        texts = texts_of(letters, count)
        if path.suffix == ".bin":
            ids = [token for text in texts for token in (*text.encode(), EOS)]
            texts = np.array(ids, "<u2").tobytes()
        write(path, texts)


def file_of_each_token(sequence):
    named = [""] * (len(sequence["tokens"]) + 1)
    for span in sequence["spans"]:
        named[span["start"] : span["end"]] = [span["file"]] * (span["end"] - span["start"])
    return named


def assert_traced(shown, seen, may_be_unknown=False):
    """Each step is what the model got, and each letter is traced to the file that has it."""
    batches = [shown(step) for step in range(1, len(seen) + 1)]
    assert [batch["digest"] for batch in batches] == column("run", "batch_digest")
    for batch, truth in zip(batches, seen, strict=True):
        assert batch["digest_checked"]
        for key in ("tokens", "targets"):
            assert [sequence[key] for sequence in batch["sequences"]] == truth[key]
    sequences = [sequence for batch in batches for sequence in batch["sequences"]]
    for sequence in sequences:
        named, before = file_of_each_token(sequence), None
        assert sequence["files"] == [*dict.fromkeys(filter(None, named))]
        for token, file in zip([*sequence["tokens"], sequence["targets"][-1]], named, strict=True):
            if ord("a") <= token <= ord("r") and not (may_be_unknown and file is None):
                assert chr(token) in Path(file).name[:3]
            if token == EOS and before and not before.endswith(".bin"):  # those are cut anywhere
                assert file == before
            before = file if ord("a") <= token <= ord("r") else None
    assert len({file for sequence in sequences for file in sequence["files"]}) >= len(ALPHABETS)
    assert any(len(sequence["files"]) > 1 for sequence in sequences)
    return sequences


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffixes", "overrides", "order"),
    [
        ([".jsonl", ".txt"], ["datamodule.mask_documents=true"], 2),
        ([".jsonl.gz", ".csv", ".txt.zst", ".parquet"], [], 2),
        ([".txt"], ["datamodule.separator='\\n'"], 2),
        ([".bin"], ["datamodule.mask_documents=true"], 2),
        ([".jsonl", ".txt", ".parquet"], [], 1),
    ],
    ids=["plain", "compressed", "separated", "tokens", "order 1"],
)
def test_each_token_is_traced_to_its_file(
    train, shown, small_blocks, monkeypatch, suffixes, overrides, order
):
    monkeypatch.setattr(manifest, "NEWEST_ORDER", order)  # No command line can choose order 1.
    write_each(*suffixes)
    seen = train(*files(*overrides), steps=13)
    assert json.loads(Path("run/checkpoints/latest/data.json").read_text())["version"] == order
    assert column("run", "epoch")[-1] != column("run", "epoch")[0]
    assert_traced(shown, seen)


def test_in_a_large_corpus_too(train, shown, small_blocks, as_if_large, monkeypatch):
    monkeypatch.setattr("baton.data.corpus.parts.SMALL_FILE_BYTES", 2000)
    write_each(".jsonl", ".txt", count=45)
    assert_traced(shown, train(*files(), steps=18))


def test_and_among_many_small_files(train, shown):
    for letters in ALPHABETS:
        for number, text in enumerate(texts_of(letters)):
            write(Path(f"corpus/{number}/{letters}.txt"), [text if number % 9 else ""])
    for sequence in assert_traced(shown, train(*files(), steps=12)):
        for span in sequence["spans"]:
            letters = bytes(t for t in sequence["tokens"][span["start"] : span["end"]] if t != EOS)
            assert letters in Path(span["file"]).read_bytes()


def test_a_text_that_is_held_out_is_told_from_its_copy(train, shown):
    for letters in ALPHABETS:
        write(Path(f"corpus/{letters}.jsonl"), ["7", "SAME 7"] * 40 + texts_of(letters, 8))
    assert_traced(shown, train(*files(), steps=8))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".parquet", ".txt"])
def test_the_hubs_files_are_named(train, shown, small_blocks, stand_in, suffix):
    write_each(suffix)
    published = {f"train/{path.name}": path.read_bytes() for path in Path("corpus").iterdir()}
    commit = stand_in.publish("acme/text", published)
    seen = train("datamodule=huggingface", "datamodule.path=acme/text", steps=12)
    for sequence in assert_traced(shown, seen):
        assert sequence["source"] == "acme/text"
        assert all(f"acme/text/resolve/{commit}/train/" in file for file in sequence["files"])


def test_bundled_files_that_are_out_of_reach_are_unknown(baton, train, stand_in):
    write_each(".txt")
    published = {f"train/{path.name}": path.read_bytes() for path in Path("corpus").iterdir()}
    stand_in.publish("acme/text", published)
    train("datamodule=huggingface", "datamodule.path=acme/text")
    stand_in.fault = lambda request: 404
    result = baton("batch", "run", "--step", 2)
    assert "(as in metrics.csv)" in result.out and "not traced" in result.err
    assert "-- file unknown" in result.out and ".txt" not in result.out


def test_an_article_that_may_run_on_names_no_file(train, shown):
    for letters in ALPHABETS:
        lines = [f"{text}\n" for text in texts_of(letters, 12)]
        lines[2::3] = [" = Z = \n"] * 4  # so each file begins inside an article
        write(Path(f"corpus/{letters}-train.parquet"), parquet_bytes(lines))
    sequences = assert_traced(shown, train(*files("datamodule.rows=wikitext"), steps=4), True)
    assert any(span["file"] is None for sequence in sequences for span in sequence["spans"])


def test_carried_tokens_that_cannot_be_traced_are_unknown(
    baton, train, shown, small_blocks, monkeypatch
):
    write_each(".jsonl")
    seen = train(*files(), steps=12)
    monkeypatch.setattr(origins, "REPLANNING_SECONDS", 0)
    monkeypatch.setattr(origins, "deque", lambda *_: time.sleep(0.5))
    sequences = assert_traced(shown, seen, may_be_unknown=True)
    unknown = [n for n, each in enumerate(sequences) if None in file_of_each_token(each)]
    assert 0 < len(unknown) < 12
    assert "\n-- file unknown\n" in baton("batch", "run", "--step", unknown[0] // 16 + 1).out


def write_conversations(folder):
    folder.mkdir()
    for letters in ALPHABETS:
        said = iter(text[:9].upper() for text in texts_of(letters, 40))
        chats = [
            [{"role": role, "content": next(said)} for role in ("user", "assistant")]
            for _ in range(20)
        ]
        write_chats(folder / f"{letters}.jsonl", chats)


def test_a_mixture_of_conversations_and_text(baton, train, shown, small_blocks):
    write_conversations(Path("chats"))
    write_each(".jsonl")
    seen = train(
        "datamodule=mixture",
        "+datamodule.mixture.chat={source:files,path:chats,rows:chat}",
        "+datamodule.mixture.text={source:files,path:corpus}",
        "datamodule.phases=[{from_step:4,weights:{chat:3,text:1}}]",
        *("datamodule.seq_len=128", "datamodule.batch_size=8"),
        steps=12,
    )
    counts = set()
    for step, truth in enumerate(seen, 1):
        sequences = shown(step)["sequences"]
        for key in ("tokens", "targets"):
            assert [sequence[key] for sequence in sequences] == truth[key]
        assert [sequence["source"] for sequence in sequences] == truth["sources"]
        for sequence, positions in zip(sequences, truth["positions"], strict=True):
            starts = {0, *sequence["document_starts"]}
            assert starts == {n for n, position in enumerate(positions) if not position}
            is_chat = sequence["source"] == "chat"
            counts.add(is_chat * len(sequence["files"]))
            for token, file in zip(sequence["tokens"], file_of_each_token(sequence), strict=False):
                if chr(token) in "".join(ALPHABETS).upper() or not (is_chat or token == EOS):
                    assert chr(token).lower() in Path(file).name[:3]
                    assert Path(file).parent.name == ("chats" if is_chat else "corpus")
    assert max(counts) > 1

    result = baton("batch", "run", "--step", 7)
    assert result.err == "" and re.search(r"^-- padding: \d+ tokens, unscored$", result.out, re.M)
    printed = re.split(r"^== sequence \d+, source (\w+)\n", result.out, flags=re.M)[1:]
    assert printed[::2] == seen[6]["sources"]
    for source, text, targets in zip(printed[::2], printed[1::2], seen[6]["targets"], strict=True):
        scored = "".join(re.findall(r"^ *\| (.*)", text, re.M))
        expected = load_tokenizer("bytes").decode([t for t in targets if t != -100])
        if source == "chat":
            assert re.sub("[⟦⟧]", "", scored) == expected
            assert "unscored | <|user|>\n" in text


def printed_text(baton, train, text, *overrides, name="a.jsonl"):
    write(Path("corpus", name), [text] * 60)
    train(*files(*overrides), steps=1)
    result = baton("batch", "run", "--step", 1)
    assert result.code == 0, result.err
    return result.out


def test_no_text_can_steer_the_terminal_or_pass_for_a_mark(baton, train, shown):
    text = "\x1b[2J\r\0\x9b\u202e\u2028\x7f\\x1b⟦ <|endoftext|> ⟧\n-- b.txt\nunscored | x"
    name = os.fsdecode(b"a\x1b[31m\n\xff.jsonl")
    out = printed_text(baton, train, text, "datamodule.seq_len=150", name=name)
    assert all(line.isprintable() for line in out.split("\n"))
    assert (
        r"\x1b[2J\r\x00\u009b\u202e\u2028\x7f\\x1b\u27e6 <|endoftext|> \u27e7"
        "\n | -- b.txt\n | unscored | x⟦<|endoftext|>⟧"
    ) in out
    assert set(re.findall("^-- .*/(.*)", out, re.M)) == {r"a\x1b[31m\n\xff.jsonl"}
    assert all(text in sequence["text"] for sequence in shown(1)["sequences"])


def test_a_character_that_an_edge_cuts_is_shown_as_bytes(baton, train):
    out = printed_text(baton, train, "走" * 30)
    assert "\n | \\xb5\\xb0走" in out and "走\\xe8\\xb5\n" in out and "\ufffd" not in out


def test_sentencepiece_keeps_its_spaces_and_bytes(baton, train):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the heron counts stones"] * 50),
        model_prefix="pieces",
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    options = "datamodule.tokenizer=pieces.model", "datamodule.seq_len=7"
    out = printed_text(baton, train, "the heron 走 counts stones " * 3, *options)
    assert re.search(r"^ \|  \w", out, re.M) and " 走 " in out and "\\xe8" in out
    assert "\ufffd" not in out and "▁" not in out


def test_a_reply_keeps_its_leading_space(baton, train):
    template = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|over|>{% endfor %}"
    template += "{{ '<|turn|>assistant' if add_generation_prompt }}"
    tokenizer = save_tokenizer(Path("pieces").absolute(), template, pieces=True)
    chat = [{"role": "user", "content": "three"}, {"role": "assistant", "content": "the weir"}]
    write_chats(Path("corpus.jsonl"), [chat] * 200)
    options = "datamodule.path=corpus.jsonl", f"datamodule.tokenizer={tokenizer}"
    train("datamodule=files", "datamodule.rows=chat", *options, steps=1)
    out = baton("batch", "run", "--step", 1).out
    assert "assistant\n         |  the weir⟦<|over|>⟧\n" in out


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--step", 0], "--step must be 1 or more"),
        (["--step", -3], "--step must be 1 or more"),
        (["--step", 17], "whose last step is 16"),
        ([], "--step"),
        (["--step", 1, "seed=2"], "seed=2"),
    ],
)
def test_bad_arguments_are_refused(baton, reference, argv, cause):
    result = baton("batch", reference(), *argv)
    assert (result.code, result.out) == (2, "") and cause in result.err


def test_a_run_that_counts_epochs_has_an_end_too(baton, train):
    write_each(".jsonl")
    last = len(train(*files("trainer.max_epochs=1"), steps=500))
    result = baton("batch", "run", "--step", last + 1)
    assert result.code == 2 and f"whose last step is {last}." in result.err


def test_a_folder_that_is_no_run_is_refused(baton, reference):
    for folder, cause in ("tensorboard", "is not a run"), ("checkpoints/latest", "is a checkpoint"):
        result = baton("batch", reference() / folder, "--step", 1)
        assert result.code == 2 and cause in result.err


def test_a_step_that_was_not_logged_is_shown_unchecked(baton, train, shown):
    write_each(".jsonl")
    seen = train(*files("trainer.log_every_n_steps=2"), steps=4)
    result = baton("batch", "run", "--step", 3)
    assert "(unchecked)" in result.out and "no digest for step 3" in result.err
    assert [sequence["tokens"] for sequence in shown(3)["sequences"]] == seen[2]["tokens"]
    assert [shown(step)["digest_checked"] for step in (3, 4)] == [False, True]


def test_another_digest_is_an_error(baton, reference, workdir):
    shutil.copytree(reference(), "run", symlinks=True)
    digest, path = column("run", "batch_digest")[4], Path("run/metrics.csv")
    path.write_text(path.read_text().replace(digest, "0123456789abcdef"))
    result = baton("batch", "run", "--step", 5, "--json")
    assert (result.code, result.out) == (1, "")
    assert digest in result.err and "0123456789abcdef" in result.err


def test_data_that_has_moved_can_be_named_and_must_be_the_same(baton, train, shown):
    write_each(".jsonl.gz")
    train(*files())
    Path("corpus").rename("moved")
    result = baton("batch", "run", "--step", 2)
    assert result.code == 2 and "datamodule.path=" in result.err
    batch = shown(2, "datamodule.path=moved")
    assert batch["digest_checked"] and "/moved/" in batch["sequences"][0]["files"][0]
    Path("moved/def.jsonl.gz").write_bytes(gzip.compress(b'{"text": "other"}\n'))
    result = baton("batch", "run", "--step", 2, "datamodule.path=moved")
    assert result.code == 2 and "def.jsonl.gz was edited" in result.err


def test_it_starts_from_the_nearest_checkpoint(train, shown, small_blocks, monkeypatch):
    write_each(".jsonl")
    train(*files("checkpoint.keep_last=9"), steps=16)
    starts, windows = [], origins.CorpusReader.windows
    monkeypatch.setattr(
        origins.CorpusReader, "windows", lambda *given: starts.append(given[2]) or windows(*given)
    )
    assert shown(13)["digest_checked"]
    assert (
        starts[0]
        == json.loads(Path("run/checkpoints/step_10/progress.json").read_text())["position"]
    )


def test_a_branch_has_its_parents_batches_and_then_its_own(baton, train, shown, small_blocks):
    write_each(".jsonl")
    parent = train(*files(), steps=10)
    Path("run").rename("parent")
    Path("seen.jsonl").unlink()
    result = baton("branch", "parent", "branch.step=5", "branch.skip_batches=3", "run_dir=run")
    assert result.code == 0, result.err
    own = [*map(json.loads, Path("seen.jsonl").read_text().splitlines())]
    assert own[0] == parent[8]
    assert_traced(shown, parent[:5] + own)


def contents(run):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in run.rglob("*")}


def test_it_needs_no_torch_and_leaves_a_damaged_run_as_it_is(reference, workdir):
    run = Path(shutil.copytree(reference(), "run", symlinks=True))
    with (run / "metrics.csv").open("a") as file:
        file.write("\0\0\0\n")
    before = contents(run)
    result = run_process(sys.executable, "-X", "importtime", *RUN_PY[1:], "batch", run, "--step=7")
    assert result.returncode == 0 and "(as in metrics.csv)" in result.stdout
    assert " numpy\n" in result.stderr and " torch\n" not in result.stderr
    assert contents(run) == before


def test_a_closed_pipe_ends_it_quietly(reference):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*RUN_PY, "batch", reference(), "--step=2"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=environment())
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_beside_a_running_job_of_two_ranks(baton, shown, base, reference, workdir):
    with started(*RUN_PY, *base, "trainer.devices=2", "run_dir=run", gates(3, 7)) as job:
        batches = {}
        for gate in (3, 7):  # before its first checkpoint, and after
            wait_for(Path(f"run/.fault_backward_{gate}_gate_0").exists)
            batches |= {step: shown(step) for step in (gate - 1, gate + 5)}
            assert f"has not reached step {gate}" in baton("batch", "run", "--step", gate).err
            Path(f"run/open_{gate}").touch()
        assert job.wait(120) == 0
    assert column("run", "batch_digest") == column(reference(), "batch_digest")
    for step, batch in batches.items():
        assert batch["digest_checked"] == (step < 7) and len(batch["sequences"]) == 12
        assert batch["digest"] == column("run", "batch_digest")[step - 1]
