import copy
import json
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from baton.data import tokenizer as module
from baton.data.tokenizer import load_tokenizer, review_loss
from baton.errors import InputError
from baton.inference.scoring import SAMPLE_CHARS, excerpts
from baton.runs.migrations.order_1 import Order1
from tests.models.tiny import save_tiny

WORDS = "the heron counted stones by weir and went Home Price: <b>9</b> 7 0x41".split()  # noqa: SIM905
LINES = [" ".join(random.Random(n).choices(WORDS, k=8)) for n in range(200)]
TEXTS = [*LINES[:5], " the  heron\n\nwent ", "café 走 ﬁ", "<s>9</s> <unk> <0x41>", "a<sep>b", ""]
RAW = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def trained(kind, **options):
    made = kind()
    made.train_from_iterator(LINES, 300, show_progress=False, special_tokens=["</s>"], **options)
    return made


def train_sentencepiece(path, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES),
            model_writer=file,
            vocab_size=320 if options.get("byte_fallback") else 60,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def loaded(made, folder):
    made.save(str(folder / "own.json"))
    return load_tokenizer(str(folder / "own.json"))


def assert_ids(path, expected, tmp_path):
    tokenizer = load_tokenizer(str(path))
    tokenizer.save(tmp_path / "saved")
    again = load_tokenizer(str(tmp_path / "saved"))
    assert tokenizer.encode_batch(TEXTS) == again.encode_batch(TEXTS) == expected
    assert [array.tolist() for array in tokenizer.encode_arrays(TEXTS)] == expected
    assert (again.fingerprint, again.cache_key) == (tokenizer.fingerprint, tokenizer.cache_key)
    assert tokenizer.decode([tokenizer.eos_id]) == "</s>"


@pytest.mark.parametrize("name", ["own.json", ".", "own-vocab.json"])
def test_a_byte_level_bpe_gives_its_trainers_ids(tmp_path, name):
    made = trained(tokenizers.ByteLevelBPETokenizer)
    made.save(str(tmp_path / "own.json"))
    made.save_model(str(tmp_path), "own")
    made._tokenizer.encode_special_tokens = True
    assert_ids(tmp_path / name, [made.encode(text).ids for text in TEXTS], tmp_path)


@pytest.mark.parametrize(
    ("name", "given", "family", "options"),
    [
        ("m.model", "m.model", None, {"user_defined_symbols": ["<sep>"]}),
        ("m.model", ".", None, {"model_type": "bpe", "add_dummy_prefix": False}),
        ("tokenizer.model", ".", None, {"byte_fallback": True, **RAW}),
        ("tokenizer.model", ".", None, {"model_type": "bpe", "byte_fallback": True, **RAW}),
        ("tokenizer.model", ".", "LlamaTokenizer", {}),
        ("tokenizer.model", ".", "LlamaTokenizer", {"model_type": "bpe"}),
    ],
)
def test_sentencepiece_gives_its_trainers_ids(tmp_path, name, given, family, options):
    trainer = train_sentencepiece(tmp_path / name, **options)
    if family:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": family}))
    assert_ids(tmp_path / given, trainer.encode(TEXTS), tmp_path)


@pytest.mark.parametrize("options", [{"user_defined_symbols": ["\n"]}, {"model_type": "word"}])
def test_a_sentencepiece_model_that_would_be_misread_is_refused(tmp_path, options):
    train_sentencepiece(tmp_path / "m.model", **options)
    with pytest.raises(InputError, match="cannot reproduce the ids"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    "kind", [tokenizers.CharBPETokenizer, tokenizers.SentencePieceBPETokenizer]
)
def test_a_pair_of_another_kind_is_refused(tmp_path, kind):
    trained(kind, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()).save_model(str(tmp_path))
    with pytest.raises(InputError, match="not a byte-level BPE"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.model": "IQ== 0\nIg== 1\n"}, "If it is a tiktoken file"),
        ({"tokenizer.model": "damaged"}, "is no SentencePiece model"),
        ({"a.model": "", "b.model": ""}, "several tokenizers"),
        ({"vocab.json": '{"model": 0}'}, "with a merges.txt beside it"),
        ({"vocab.txt": "[SEP]\n"}, "holds no tokenizer"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([("?", 0), ("</s>", 0), *((char, -5) for char in "</s>a")], 0),
        models.WordLevel({"?": 0, "</s>": 1, "a": 2}, "?"),
        models.BPE(
            {token: i for i, token in enumerate(["?", "</s>", "</", "s>", *"</s>a"])},
            [("<", "/"), ("s", ">"), ("</", "s>")],
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_text_spells_a_special_token_only_as_in_release_1(tmp_path, model):
    made = tokenizers.Tokenizer(model)
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(["</s>", "<pad>"])
    made.add_tokens(["heron"])
    new = loaded(made, tmp_path)
    old = Order1().adapt_tokenizer(new)
    assert old.encode("a </s>") == made.encode("a </s>").ids
    assert new.eos_id not in new.encode("a </s>")
    assert new.encode("a heron") == made.encode("a heron").ids
    assert new.cache_key != new.fingerprint == old.fingerprint == old.cache_key


def test_other_tokenizers_are_as_in_release_1(tmp_path):
    plain = load_tokenizer("bytes")
    assert plain.cache_key == "728fd0929dfd93c9"
    assert [array.tolist() for array in plain.encode_arrays(["é", ""])] == [[195, 169], []]
    bpe = loaded(trained(tokenizers.ByteLevelBPETokenizer), tmp_path)
    assert Order1().adapt_tokenizer(bpe).cache_key == bpe.cache_key


def test_a_copy_finds_no_special_token_either(tmp_path):
    bpe = loaded(trained(tokenizers.ByteLevelBPETokenizer), tmp_path)
    assert bpe.eos_id not in copy.deepcopy(bpe).encode("a</s>")


@pytest.mark.parametrize(
    ("normalizer", "share"),
    [(normalizers.NFKC(), 0), (normalizers.Lowercase(), 1 / 10), (normalizers.Strip(), 1 / 10)],
)
@pytest.mark.parametrize("decoder", [tokenizers.decoders.ByteLevel(), None])
def test_folded_and_dropped_characters_are_lost(tmp_path, normalizer, share, decoder):
    made = tokenizers.Tokenizer(models.BPE())
    made.normalizer, made.decoder = normalizer, decoder
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    made.train_from_iterator(LINES, trainers.BpeTrainer(special_tokens=["</s>"], **options))
    assert loaded(made, tmp_path).lost_share(["Aﬁ é.\n", "a"]) == share


def test_eval_says_how_much_text_was_unknown(baton, tmp_path):
    train_sentencepiece(tmp_path / "m.model")
    save_tiny(tmp_path / "model")
    load_tokenizer(str(tmp_path / "m.model")).save(tmp_path / "model")
    (tmp_path / "a.txt").write_text("the heron went 走走走走走", encoding="utf-8")
    result = baton("eval", tmp_path / "model", "--data", tmp_path / "a.txt", "--json")
    assert json.loads(result.out)["lost_share"] == 0.5
    assert "loses 50.0% of this text" in result.err


def test_a_large_text_is_sampled_throughout():
    sample = "".join(excerpts(["a" * 3 * SAMPLE_CHARS, *["b" * 64] * (SAMPLE_CHARS // 64)]))
    assert len(sample) == pytest.approx(SAMPLE_CHARS, rel=0.2)
    assert sample.count("b") / len(sample) == pytest.approx(0.25, abs=0.05)


def test_only_a_notable_loss_is_warned_of(monkeypatch):
    said = []
    monkeypatch.setattr(module.log, "warning", lambda text, *values: said.append(text % values))
    review_loss("t5", 0.004, pytest.fail)
    review_loss("t5", 0.005, pytest.fail)
    assert len(said) == 1 and "t5 loses 0.5%" in said[0]
