"""An export means the same to `transformers` 4 and 5, and to the programs built on them."""

import copy
import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from baton.data.tokenizer import load_tokenizer
from baton.models.hf.export import write_transformers
from baton.models.hf.portable import portable_config
from baton.models.hf.settings import ModelSettings
from tests.cli import read_exports
from tests.gpu.machine import unavailable
from tests.hub_stand_in import HubStandIn
from tests.models.tiny import LLAMA3_ROPE, TEMPLATE, edit_json, save_instruct, save_tiny
from tests.support import run_process

TRANSFORMERS_4 = Path(sys.prefix, "transformers-4")

PLAIN = {"rope_type": "default", "rope_theta": 77.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 3.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1.0, 2.0, 3.0], "long_factor": [2.0, 3.0, 5.0]}
PARTIAL = {"partial_rotary_factor": 0.75}
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
GEMMA3 = WINDOWS | {
    "head_dim": 8,
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": PLAIN | {"rope_theta": 33.0},
    },
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32}
# Each has values other than its defaults, in the keys that the two versions spell differently.
FAMILIES = {
    "gemma2": WINDOWS | {"head_dim": 8, "attn_logit_softcapping": 0.5, "rope_parameters": PLAIN},
    "gemma3_text": GEMMA3 | {"tie_word_embeddings": False},
    "gemma3": {
        "text_config": SIZES | GEMMA3,
        "vision_config": TOWER | {"num_attention_heads": 2},
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": False,
    },
    "gpt2": {"tie_word_embeddings": False},
    "gpt_neox": {"rope_parameters": LINEAR | PARTIAL},
    "gpt_oss": WINDOWS | EXPERTS | {"head_dim": 8, "rope_parameters": YARN},
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "mistral": {"sliding_window": 5, "rope_parameters": PLAIN, "tie_word_embeddings": True},
    "mixtral": EXPERTS | {"rope_parameters": PLAIN},
    "olmo2": {"rope_parameters": LINEAR},
    "olmo3": WINDOWS | {"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}},
    "phi": {"rope_parameters": PLAIN | PARTIAL},
    "phi3": {
        "rope_parameters": PLAIN | PARTIAL | FACTORS | {"rope_type": "longrope"},
        "original_max_position_embeddings": 16,
    },
    "qwen2": WINDOWS | {"use_sliding_window": True, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16, "rope_parameters": YARN},
}


def config_of(family):
    sizes = {} if family == "gemma3" else SIZES
    return AutoConfig.for_model(family, **copy.deepcopy(sizes | FAMILIES[family]))


def written(config):
    return portable_config(json.loads(config.to_json_string()))


def read_json(*path):
    return json.loads(Path(*path).read_text())


@pytest.mark.parametrize(
    ("family", "old_keys"),
    [
        ("mistral", {"rope_theta": 77.0, "rope_scaling": None}),
        ("phi", {"rope_theta": 77.0, "partial_rotary_factor": 0.75}),
        ("gpt_neox", {"rotary_emb_base": 77.0, "rotary_pct": 0.75}),
        ("gpt2", {"n_ctx": 64}),
        ("olmo2", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("phi3", {"rope_scaling": {"type": "longrope"} | FACTORS}),
        ("gemma3_text", {"rope_theta": 77.0, "rope_local_base_freq": 33.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen3_moe", {"num_experts": 4}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
        ("mamba2", {"time_step_limit": [0.0, math.inf]}),
    ],
)
def test_a_config_has_the_keys_of_version_4_and_is_the_same_to_version_5(family, old_keys):
    config = config_of(family)
    content = written(config)
    assert {key: content[key] for key in old_keys} == old_keys
    assert portable_config(content) == content
    reloaded = type(config).from_dict(content)
    for key, value in config.to_dict().items():
        if key == "rope_parameters":
            assert reloaded.rope_parameters.items() >= value.items()
        else:
            assert reloaded.to_dict()[key] == value


def test_a_rope_that_version_4_cannot_express_gets_a_warning(caplog):
    config = config_of("olmo3")
    written(config)
    assert not caplog.text
    config.rope_parameters["sliding_attention"]["rope_theta"] = 33.0
    assert written(config)["rope_theta"] == 77.0
    assert "Load the export with transformers 5" in caplog.text


def save_sentencepiece_model(folder, adds_bos, tokenizer_class="LlamaTokenizer"):
    """A Llama with a SentencePiece tokenizer and one added token, as version 5 saves it."""
    save_tiny(folder, vocab_size=330, bos_token_id=1, eos_token_id=2)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the heron counts stones, and then five"] * 50),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    tokenizer = getattr(transformers, tokenizer_class).from_pretrained(
        folder, add_bos_token=adds_bos, chat_template=TEMPLATE, **roles
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.save_pretrained(folder)


def export(baton, model, out):
    result = baton("export", model, out)
    assert result.code == 0, result.err


def train(baton, run, *overrides):
    short = ["trainer.max_steps=1", "trainer.sample_tokens=0", f"run_dir={run}"]
    result = baton("experiment=debug", *short, *overrides)
    assert result.code == 0, result.err


def test_a_new_model_keeps_what_llama_cpp_reads_of_a_sentencepiece_tokenizer(
    baton, workdir, monkeypatch
):
    base = workdir / "base"
    save_sentencepiece_model(base, adds_bos=False)
    with HubStandIn() as hub:
        hub.redirect(monkeypatch, workdir)
        hub.publish("acme/pieces", {path.name: path.read_bytes() for path in base.iterdir()})
        train(baton, "run", "datamodule.tokenizer=acme/pieces")
    export(baton, "run", "out")
    assert Path("out/tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    options = read_json("out/tokenizer_config.json")
    added = options["added_tokens_decoder"][str(load_tokenizer("out").vocab_size - 1)]
    assert (added["content"], added["special"], options["add_bos_token"]) == ("<turn>", True, False)
    ids = AutoTokenizer.from_pretrained("out")(read_exports.TEXTS).input_ids
    assert ids == load_tokenizer("base").encode_batch(read_exports.TEXTS)


def test_a_tokenizer_that_version_5_saved_is_written_as_version_4_reads_it(workdir):
    save_instruct(workdir / "base")
    tokenizer = AutoTokenizer.from_pretrained("base", extra_special_tokens={"end_token": "</turn>"})
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.save_pretrained("base")
    load_tokenizer("base").save(workdir / "out")
    options = read_json("out/tokenizer_config.json")
    assert options["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert options["additional_special_tokens"] == ["<turn>"]
    assert options["extra_special_tokens"] == {"end_token": "</turn>"}
    saved = AutoTokenizer.from_pretrained("out")
    assert (saved.end_token, saved.extra_special_tokens) == ("</turn>", ["<turn>"])


@pytest.mark.slow
def test_transformers_4_gives_the_same_logits_and_ids(baton, trained_run, workdir):
    if not TRANSFORMERS_4.is_dir():
        unavailable(f"`make install` has not put transformers 4 into {TRANSFORMERS_4}.")
    exports = workdir / "exports"
    logits = {}

    for family in FAMILIES:  # Built from a config, as the model of a checkpoint is.
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_of(family)).eval()
        logits[family] = model(read_exports.TOKENS, use_cache=False).logits
        write_transformers(exports / family, model, ModelSettings(64))

    export(baton, trained_run, exports / "from_scratch")
    save_instruct(workdir / "llama3", rope_parameters=LLAMA3_ROPE).save_pretrained("llama3")
    save_tiny(workdir / "qwen3", "qwen3", head_dim=16, rope_parameters=PLAIN)
    save_sentencepiece_model(workdir / "bos", adds_bos=True)
    save_sentencepiece_model(workdir / "no_bos", adds_bos=False)
    save_sentencepiece_model(workdir / "gemma_pieces", False, "GemmaTokenizer")
    for name in ("spaced", "json_only"):
        shutil.copytree("bos", name)
        edit_json(workdir / name / "tokenizer_config.json", add_prefix_space=True, legacy=False)
    Path("json_only/tokenizer.model").unlink()
    for base in ("llama3", "qwen3", "bos", "no_bos", "gemma_pieces", "spaced", "json_only"):
        export(baton, base, exports / base)
        logits[base] = read_exports.read(workdir / base)["logits"]
    config_of("qwen3_moe").save_pretrained("experts")
    experts = ["model=transformers", "model.name=./experts", "+model.vocab_size=330"]
    train(baton, "run", *experts, "datamodule.tokenizer=./bos/tokenizer.model")
    export(baton, "run", exports / "experts")

    script = read_exports.__file__
    done = run_process("env", sys.executable, script, exports, PYTHONPATH=str(TRANSFORMERS_4))
    assert done.returncode == 0, done.stderr
    version, readings = torch.load(exports / "readings.pt")
    assert version.startswith("4.") and readings.keys() == {*logits, "from_scratch", "experts"}
    assert {name: old["faults"] for name, old in readings.items() if old["faults"]} == {}
    for name, old in readings.items():
        new = read_exports.read(exports / name)
        expected = logits.get(name, new["logits"])
        for reading in (old, new):
            assert (reading.pop("logits") - expected).abs().max() < 1e-4, name
        assert old == new, name
