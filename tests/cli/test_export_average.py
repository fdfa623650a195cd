"""`baton export --average`, and `--raw`."""

import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.inference.pretrained import Pretrained
from tests.models.tiny import add_bos, save_tiny
from tests.support import weights

BRIEF = ["experiment=debug", "datamodule.seq_len=16", "datamodule.val_tokens=64", "logger=none"]
BRIEF += ["trainer.max_steps=3", "trainer.sample_tokens=0", "checkpoint.every_n_steps=1"]
EMA = "+callbacks.ema={_target_:lightning.pytorch.callbacks.EMAWeightAveraging,decay:0.8}"


def steps_of(run):
    return sorted(Path(run, "checkpoints").glob("step_*"))


def mean(states):
    return {name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]}


def test_the_mean_of_checkpoints_takes_the_memory_of_two(baton, shared_run, workdir, monkeypatch):
    steps = steps_of(shared_run(*BRIEF))
    load, loaded, alive = Pretrained.load, [], []

    def watched_load(*arguments):
        network = load(*arguments)
        loaded.append(weakref.ref(network.module.embedding))
        alive.append(sum(each() is not None for each in loaded))
        return network

    monkeypatch.setattr(Pretrained, "load", watched_load)
    models = [*steps, steps[0]]  # one that is named twice counts twice
    assert baton("export", *models, "out", "--average").code == 0
    assert alive == [1, 2, 2, 2]
    expected = mean([weights(model) for model in models])
    expected["embedding"][257:] = 0  # an export has no padding
    torch.testing.assert_close(weights("out"), expected, atol=1e-7, rtol=1e-6)
    card = Path("out/README.md").read_text()
    assert "at step 3, " in card and "validation loss" not in card


def test_tied_weights_of_transformers_are_averaged_once(baton, workdir):
    save_tiny(Path("base"), "gpt2", tie_word_embeddings=True)
    assert baton(*BRIEF, "model=transformers", "init_from=base", "run_dir=run").code == 0
    assert baton("export", *steps_of("run"), "out", "--average").code == 0
    found = AutoModelForCausalLM.from_pretrained("out").state_dict(prefix="model.")
    expected = mean([weights(step) for step in steps_of("run")])
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-6)


def test_published_models_are_averaged_in_fp32_and_not_copied(baton, workdir):
    for name, scale in (("a", 0.1), ("b", 0.3)):
        save_tiny(Path(name), initializer_range=scale).bfloat16().save_pretrained(name)
    stored = [load_file(f"{name}/model.safetensors") for name in "ab"]
    expected = mean([{name: each.float() for name, each in state.items()} for state in stored])
    assert baton("export", "a", "b", "out", "--average").code == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), expected, atol=1e-7, rtol=0)
    assert baton("export", "a", "b", "half", "--average", "--dtype", "bfloat16").code == 0
    assert AutoModelForCausalLM.from_pretrained("half").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"hidden_size": 16}, "dim is 16, and not 32"),
        ({"num_attention_heads": 2, "num_key_value_heads": 1}, "n_heads is 2"),
        ({"rope_theta": 50.0}, "rope_theta is 50"),
        ({"tie_word_embeddings": True}, "tie_embeddings is True"),
        ({}, "another tokenizer"),
    ],
)
def test_models_that_differ_are_refused(baton, workdir, changes, said):
    save_tiny(Path("a"))
    save_tiny(Path("b"), **changes)
    if not changes:
        add_bos(Path("b"))
    result = baton("export", "a", "a", "b", "out", "--average")
    assert result.code == 2 and said in result.err, result.err
    assert sorted(path.name for path in workdir.iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("a b out", "add --average"),
        ("a b --average", "two or more"),
        ("a b out --average --adapter", "no --average"),
    ],
)
def test_flags_that_do_not_go_together(baton, workdir, words, said):
    result = baton("export", *words.split())
    assert result.code == 2 and said in result.err


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_raw_weights_are_those_of_the_run_without_averaging(baton, shared_run, workdir, devices):
    argv = [*BRIEF, f"trainer.devices={devices}"]
    plain, averaged = shared_run(*argv), shared_run(*argv, EMA)

    def exported(*words):
        result = baton("export", *words, "out", "--overwrite")
        assert result.code == 0, result.err
        return Path("out/model.safetensors").read_bytes()

    assert exported(averaged) != exported(plain) == exported(averaged, "--raw")
    assert "not their average" in Path("out/README.md").read_text()
    assert exported(*steps_of(averaged), "--raw", "--average") == exported(
        *steps_of(plain), "--average"
    )
