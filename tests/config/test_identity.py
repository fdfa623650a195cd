import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.identity import run_name
from baton.config.parse import from_dict
from baton.launch.compose import run_hydra


def composed(*argv):
    configs = []
    run_hydra(configs.append, argv, trains=False)
    return configs[0]


def name_of(*overrides):
    return composed("experiment=debug", *overrides).run_dir.split("logs/debug/")[1]


def test_a_run_is_named_by_what_changes_its_result(workdir):
    operational = ["trainer.devices=2", "datamodule.micro_batch_size=1", "trainer.max_time=9"]
    assert name_of(*operational, "checkpoint.keep_last=1", "logger=none") == "default"
    assert name_of("optimizer.lr=0.003", "trainer.max_epochs=-1") == "default"
    assert name_of("seed=1", "optimizer.lr=1e-3") == "optimizer.lr-0.001__seed-1"
    assert name_of("optimizer.lr=0.001", "seed=1") == "optimizer.lr-0.001__seed-1"


def test_a_path_has_one_name_however_it_is_spelt(workdir):
    spellings = ("texts", "./texts/", workdir / "texts")
    assert len({name_of("datamodule=files", f"datamodule.path={p}") for p in spellings}) == 1


@settings(derandomize=True, max_examples=200)
@given(st.text(), st.text())
def test_names_are_safe_short_and_distinct(one, other):
    names = [run_name({"datamodule.path": (None, text)}) for text in (one, other)]
    assert re.fullmatch(r"[\w.-]{1,80}", names[0], re.ASCII)
    assert (names[0] == names[1]) == (one == other)


@pytest.mark.parametrize("text", ["${oc.env:HOME}", r"a\${b}", r"\\${", "$x"])
def test_stored_text_is_never_interpolated(text):
    assert from_dict({"datamodule": {"path": text}}).datamodule.path == text


def test_hf_wikitext_is_as_documented(workdir):
    config = composed("experiment=hf_wikitext")
    model, data, optimizer = config.model, config.datamodule, config.optimizer
    shape = model.dim, model.n_layers, model.n_heads, model.n_kv_heads, model.mlp_dim
    assert shape == (384, 12, 6, 3, 1024) and model.tie_embeddings
    assert (data.path, data.config) == ("Salesforce/wikitext", "wikitext-103-raw-v1")
    assert (data.tokenizer, data.seq_len, data.batch_size) == ("openai-community/gpt2", 1024, 16)
    assert (optimizer.name, optimizer.lr, optimizer.betas) == ("adamw", 3e-4, [0.9, 0.95])
    assert (config.scheduler.name, config.scheduler.warmup_steps) == ("cosine", 50)
    assert (config.trainer.max_steps, config.checkpoint.every_n_steps) == (500, 100)
    assert config.run_dir == str(workdir / "logs/hf_wikitext/default")
