import json
import math

import pytest
import torch
import torch.nn.functional as F

from tests.models.tiny import EOS, add_bos, save_tiny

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
    found = scores(result)
    assert (found.pop("path"), found.pop("step")) == (str(tmp_path / "model"), None)
    assert found == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "bits_per_byte": loss * (len(ids) - 1) / math.log(2) / len(ids),
            "tokens": len(ids) - 1,
            "lost_share": 0,
        },
        rel=1e-5,
    )


def test_a_tokenizers_bos_comes_before_each_document(baton, tmp_path, text_file):
    reference = save_tiny(tmp_path / "model")
    add_bos(tmp_path / "model")
    ids = torch.tensor([EOS, *TEXT.encode()])
    loss = F.cross_entropy(reference(ids[None, :-1]).logits[0], ids[1:]).item()
    found = scores(baton("eval", tmp_path / "model", "--data", text_file, "--json"))
    assert (found["tokens"], found["loss"]) == (len(ids) - 1, pytest.approx(loss, rel=1e-5))


def test_several_models_are_each_named(baton, trained_run, tmp_path, text_file):
    save_tiny(tmp_path / "gpt2", "gpt2")
    models = [trained_run / "checkpoints" / "step_10", trained_run, tmp_path / "gpt2"]
    paths = [str(path) for path in (models[0], models[0].with_name("step_20"), models[2])]
    found = scores(baton("eval", *models, "--data", text_file, "--json"))
    assert [(each["path"], each["step"]) for each in found] == [
        *zip(paths, [10, 20, None], strict=True)
    ]
    assert found == [scores(baton("eval", each, "--data", text_file, "--json")) for each in models]
    assert len({each["loss"] for each in found}) == 3
    shown = baton("eval", *models, "--data", text_file).out
    assert f"{paths[0]} (step 10)" in shown and shown.count("perplexity") == 3
    for last, cause in ((tmp_path / "gpt2", "give --data"), (tmp_path / "missing", "missing")):
        refused = baton("eval", trained_run, last)
        assert (refused.code, refused.out) == (2, "") and cause in refused.err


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
