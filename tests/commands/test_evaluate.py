import json
import math

import pytest
import torch
import torch.nn.functional as F

from tests.models.tiny import save_tiny

TEXT = "A naïve text,\n\nof three lines.\n"


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def scores(result):
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    "options", [{}, {"family": "gpt2"}, {"attention_bias": True}, {"family": "qwen2"}]
)
def test_any_causal_model_scores_as_in_transformers(baton, tmp_path, text_file, options):
    reference = save_tiny(tmp_path / "model", **options)
    ids = torch.tensor(list(TEXT.encode()))
    loss = F.cross_entropy(reference(ids[None, :-1]).logits[0], ids[1:]).item()
    result = baton("eval", tmp_path / "model", "--data", text_file, "--json")
    assert result.err == ""
    assert scores(result) == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "bits_per_byte": loss * (len(ids) - 1) / math.log(2) / len(ids),
            "tokens": len(ids) - 1,
            "lost_share": 0,
        },
        rel=1e-5,
    )


def test_each_row_is_a_document(baton, trained_run, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"body": "four"}\n{"body": "and seven"}\n')
    flags = ("--data", tmp_path / "rows.jsonl", "--text_field", "body", "--json")
    assert scores(baton("eval", trained_run, *flags))["tokens"] == 3 + 8


def test_a_runs_splits_serve_it_and_a_baseline(baton, tmp_path, text_file):
    (tmp_path / "train.txt").write_text(TEXT * 100, encoding="utf-8")
    (tmp_path / "test.txt").write_text("Eleven long")
    run = tmp_path / "run"
    trained = baton(
        "experiment=debug",
        "datamodule=files",
        f"datamodule.path={tmp_path / 'train.txt'}",
        f"datamodule.val_path={text_file}",
        f"datamodule.test_path={tmp_path / 'test.txt'}",
        "trainer.max_steps=1",
        f"run_dir={run}",
    )
    assert trained.code == 0, trained.err
    assert scores(baton("eval", run, "--json")) == scores(
        baton("eval", run, "--data", text_file, "--json")
    )
    assert "tokens       10 " in baton("eval", run, "--split", "test").out
    save_tiny(tmp_path / "gpt2", "gpt2")
    other = baton("eval", tmp_path / "gpt2", "--data", run, "--split", "test", "--json")
    assert scores(other)["tokens"] == 10


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "give --data"),
        ("--data missing.txt", "missing.txt"),
        ("--data one.txt", "nothing to score"),
        ("--data text.txt --context 0", "--context"),
        ("--data text.txt --context 65", "more than the model's 64"),
        ("--data text.txt --context 8 --stride 9", "--stride"),
        ("--data text.txt --split test", "--split"),
    ],
)
def test_bad_input_is_named(baton, tmp_path, text_file, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "gpt2", "gpt2")
    (tmp_path / "one.txt").write_text("a")
    result = baton("eval", tmp_path / "gpt2", *flags.split())
    assert (result.code, result.out) == (2, "")
    assert cause in result.err
