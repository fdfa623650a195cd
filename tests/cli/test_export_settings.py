"""An export keeps all of its base that training did not change."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from baton import api
from baton.config.schema import Config, DataConfig
from baton.data.tokenizer import load_tokenizer
from baton.inference.pretrained import run_settings
from baton.models.hf.portable import portable_config
from baton.models.hf.settings import ModelSettings
from baton.storage import hub
from tests.hub_stand_in import HubStandIn
from tests.models.tiny import (
    BOS,
    END_TURN,
    EOS,
    LLAMA3_ROPE,
    TEMPLATE,
    edit_json,
    random_tokens,
    save_instruct,
    save_tiny,
    smollm2,
)
from tests.support import ROOT, rewound, write_corpus

BASE = Path("base")
NAMED = {"default": TEMPLATE, "tool_use": "Tools: " + TEMPLATE}


@pytest.fixture
def ok(baton, workdir):
    def call(*argv):
        result = baton(*argv)
        assert result.code == 0, result.err
        return result

    return call


@pytest.fixture
def train(ok, workdir):
    data = ["datamodule=files", f"datamodule.path={write_corpus(workdir)}", "datamodule.seq_len=16"]
    short = ["trainer.max_steps=1", "trainer.sample_tokens=0"]
    return lambda run, *more: ok("experiment=debug", *data, *short, f"run_dir={run}", *more)


def read(folder, name="config"):
    return json.loads(Path(folder, f"{name}.json").read_text())


def behaviour(folder):
    """What `transformers` makes of all but the weights."""
    tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    names = ("chat_template", "special_tokens_map", "model_max_length", "padding_side")
    return {
        "config": config.to_dict() | {"dtype": None, "_name_or_path": None},
        "generation": read(folder, "generation_config"),
        "class": type(tokenizer),
        "ids": tokenizer([" a  b 1234", "<s>x</turn><|im_end|>\n"]).input_ids,
        "special": sorted(tokenizer.all_special_ids),
    } | {name: getattr(tokenizer, name) for name in names}


def assert_copy(folder, original):
    assert behaviour(folder) == behaviour(original)
    assert read(folder) == portable_config(read(original))
    assert read(folder).items() >= read(original).items()
    ours, theirs = (load_file(Path(each, "model.safetensors")) for each in (folder, original))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)  # the dtypes too


def test_an_untouched_model_changes_only_its_dtype_and_only_if_asked(ok):
    save_instruct(BASE)
    ok("export", BASE, "same")
    assert_copy("same", BASE)
    ok("export", BASE, "wide", "--dtype", "float32")
    assert behaviour("wide") == behaviour(BASE)
    old_names = {"torch_dtype": "float32", "rope_theta": 10_000, "rope_scaling": None}
    assert read("wide") == read(BASE) | {"dtype": "float32"} | old_names
    assert {t.dtype for t in load_file("wide/model.safetensors").values()} == {torch.float32}


@pytest.mark.slow
def test_an_untouched_smollm2_instruct_is_the_same_model(ok):
    files = smollm2("HuggingFaceTB/SmolLM2-135M-Instruct").source
    ok("export", files.name, "same")
    assert_copy("same", files.weights()[0].parent)
    assert read("same") == files.config  # Version 4 wrote it, so it needs no other keys.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_resumed_fine_tune_of_a_fine_tune_needs_neither_base(ok, train, family):
    save_instruct(BASE, family)
    expected, model = behaviour(BASE), ["model=transformers"] * (family == "gpt2")
    train("first", "init_from=base", *model)
    shutil.rmtree(BASE)
    two_saves = ["trainer.max_steps=2", "checkpoint.every_n_steps=1", "checkpoint.keep_last=2"]
    train("second", "init_from=first", *two_saves, "trainer.sample_tokens=2", *model)
    rewound("second", "resumed", step=1)
    for gone in ("first", "second"):
        shutil.rmtree(gone)
    ok("resume", "resumed")
    ok("export", "resumed", "out")
    if family == "gpt2":
        expected["config"]["n_ctx"] = 128  # added for llama.cpp
    assert behaviour("out") == expected
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.float32  # as it was trained
    module = api.load("resumed")
    assert (module.settings.context, module.settings.stop_ids) == (128, [EOS, END_TURN])
    card = Path("out/README.md").read_text()
    assert "| Context | 128 tokens |" in card and "| Started from | first |" in card
    assert r"| Stop tokens | `<\|endoftext\|>`, `</turn>` |" in card
    assert "apply_chat_template" in card and "base_model" not in card


def test_longer_sequences_lengthen_the_context_and_leave_the_rotation(ok, train):
    save_instruct(BASE, rope_parameters=LLAMA3_ROPE)
    rope = read(BASE)["rope_parameters"]
    del rope["original_max_position_embeddings"]
    edit_json(BASE / "config.json", rope_parameters=rope)
    train("long", "init_from=base", "datamodule.seq_len=160")
    train("short", "init_from=long")
    tokens = random_tokens(1, 100)
    for flags, context in (((), 160), (("--context", 999), 999)):
        ok("export", "short", "out", "--overwrite", *flags)
        assert read("out")["max_position_embeddings"] == context
        assert AutoTokenizer.from_pretrained("out").model_max_length == context
        exported = AutoModelForCausalLM.from_pretrained("out")
        torch.testing.assert_close(exported(tokens).logits, api.load("short")(tokens))


def test_an_older_base_has_its_defaults_in_its_config(ok, train):
    save_instruct(BASE)
    (BASE / "generation_config.json").unlink()
    edit_json(BASE / "config.json", eos_token_id=END_TURN, do_sample=True, top_k=7)
    before = AutoModelForCausalLM.from_pretrained(BASE).generation_config
    train("run", "init_from=base")
    ok("export", "run", "out")
    after = AutoModelForCausalLM.from_pretrained("out").generation_config
    for key in ("top_k", "do_sample", "bos_token_id", "pad_token_id"):
        assert getattr(after, key) == getattr(before, key) is not None
    assert after.eos_token_id == [END_TURN, EOS]  # training ended each document with the second


def test_the_end_of_a_reply_becomes_a_stop_token_and_stays_one(workdir):
    save_instruct(BASE)
    tokenizer, base = load_tokenizer("base"), ModelSettings(128, {}, {"eos_token_id": EOS})
    plain, chat = (Config(datamodule=DataConfig(rows=rows)) for rows in ("documents", "chat"))
    assert run_settings(plain, tokenizer, base).stop_ids == [EOS]
    for start in (base, None):
        tuned = run_settings(chat, tokenizer, start)
        assert tuned.stop_ids == run_settings(plain, tokenizer, tuned).stop_ids == [EOS, END_TURN]


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("template", [TEMPLATE, NAMED, {"rag": TEMPLATE}], ids=len)
def test_templates_in_each_form(ok, template, inline):
    save_instruct(BASE)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = template
    (BASE / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(BASE, save_jinja_files=not inline)
    ok("export", BASE, "out")
    assert AutoTokenizer.from_pretrained("out").chat_template == template
    assert load_tokenizer("out").chat_template == (None if "rag" in template else TEMPLATE)


def test_an_export_with_a_template_can_be_replaced_by_one_without(ok, trained_run):
    save_instruct(BASE)
    ok("export", BASE, "out")
    ok("export", trained_run, "out", "--overwrite")
    assert AutoTokenizer.from_pretrained("out").chat_template is None


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize("files", ["tokenizer.json", "pair", "pair alone"])
def test_add_bos_token_means_what_it_does_to_transformers(workdir, files, adds):
    save_tiny(BASE)
    if files != "tokenizer.json":
        tokenizers.Tokenizer.from_file("base/tokenizer.json").model.save("base")
        (BASE / "tokenizer.json").unlink()
    token = {"__type": "AddedToken", "content": "<|endoftext|>"}
    older = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": adds, "bos_token": token}
    (BASE / "tokenizer_config.json").write_text(json.dumps(older))
    (BASE / "config.json").unlink()
    expected = AutoTokenizer.from_pretrained(BASE)("a").input_ids
    if files == "pair alone":
        edit_json(BASE / "tokenizer_config.json", tokenizer_class=None)
    tokenizer = load_tokenizer("base")
    tokenizer.save(Path("saved"))
    assert AutoTokenizer.from_pretrained("saved")("a").input_ids == expected
    assert tokenizer.bos_id == load_tokenizer("saved").bos_id == (EOS if expected[1:] else None)
    assert read("saved", "tokenizer_config")["add_bos_token"] == adds
    assert files == "tokenizer.json" or len(expected) == 1 + adds


def test_a_new_model_takes_a_tokenizers_bos_but_not_its_limits_or_closing_token(ok, train):
    save_instruct(BASE)
    made = tokenizers.Tokenizer.from_file("base/tokenizer.json")
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </turn>", special_tokens=[("<s>", BOS), ("</turn>", END_TURN)]
    )
    made.save("base/tokenizer.json")
    train("run", "datamodule.tokenizer=./base")
    ok("export", "run", "out")
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert tokenizer("a").input_ids == [BOS, ord("a")] and tokenizer.model_max_length != 128
    assert (read("out")["bos_token_id"], read("out")["max_position_embeddings"]) == (BOS, 16)
    assert load_tokenizer("out").cache_key == load_tokenizer("base").cache_key


def test_a_checkpoint_of_release_1_exports_as_it_did(ok):
    run = ROOT / "tests/fixtures/format_1/run"
    ok("export", run, "out")
    assert read("out", "generation_config") == {f"{k}_token_id": EOS for k in ("bos", "eos", "pad")}
    config, seq_len = read("out"), api.load(run).config.datamodule.seq_len
    assert (config["max_position_embeddings"], config["torch_dtype"]) == (seq_len, "float32")
    assert config["bos_token_id"] == config["eos_token_id"] == EOS
    for name in ("tokenizer", "tokenizer_config"):
        assert read("out", name) == read(run / "checkpoints/step_5/tokenizer", name)


def test_stop_tokens_that_are_no_ids_are_refused(baton, workdir):
    save_instruct(BASE)
    edit_json(BASE / "generation_config.json", eos_token_id="</turn>")
    result = baton("export", BASE, "out")
    assert result.code == 2 and "eos_token_id of base" in result.err


@pytest.fixture
def published(workdir, monkeypatch):
    """A Hub with the model `acme/instruct`, which is a copy of the folder `base`."""
    save_instruct(BASE)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = NAMED
    tokenizer.save_pretrained(BASE)
    files = {str(p.relative_to(BASE)): p.read_bytes() for p in BASE.rglob("*") if p.is_file()}
    with HubStandIn() as stand_in:
        stand_in.redirect(monkeypatch, workdir)
        stand_in.publish("acme/instruct", files)
        yield stand_in


def test_a_hub_model_is_fetched_whole_and_once(ok, train, published):
    train("run", "init_from=acme/instruct")
    published.requests.clear()
    ok("export", "run", "tuned")
    ok("export", "acme/instruct", "same")
    assert not published.requests
    assert behaviour("tuned") == behaviour("same") == behaviour(BASE)
    assert "base_model: acme/instruct\n" in Path("tuned/README.md").read_text()


def test_a_cache_that_lacks_the_settings_is_completed_at_its_own_commit(ok, published):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hub.Repository("acme/instruct").download(name)
    published.publish("acme/instruct", {"chat_template.jinja": b"a later one"})
    published.fault = lambda request: 503
    published.requests.clear()
    assert "Going on with what is cached" in ok("export", "acme/instruct", "part").err
    assert len(published.requests) == 1
    published.fault = lambda request: None
    hub._unanswered.clear()  # as in a new process
    assert ok("export", "acme/instruct", "whole").err == ""
    assert_copy("whole", BASE)
