import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton import api
from baton.errors import InputError
from baton.inference import prediction
from baton.inference.sampling import window_start
from tests.models.tiny import BOS, END_TURN, EOS, TEMPLATE, TURN, edit_json, save_instruct, smollm2

BASE = Path("base")
GREEDY = ("--temperature", "0", "--max_tokens", "8", "--json")


@pytest.fixture
def theirs(workdir):
    return save_instruct(BASE)


@pytest.fixture
def seen(monkeypatch):
    """The ids of each prompt that reaches the model."""
    noted, continue_texts = [], prediction.continue_texts

    def noting(model, prompts, *args, **options):
        noted.extend(prompts)
        return continue_texts(model, prompts, *args, **options)

    monkeypatch.setattr(prediction, "continue_texts", noting)
    return noted


def said(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def templated(messages, folder=BASE):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def continued(model, ids, count=8):
    ids = torch.tensor([ids])
    options = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    return model.generate(ids, **options)[0, ids.shape[1] :].tolist()


def samples(result):
    assert result.code == 0, result.err
    return [sample for line in result.out.splitlines() for sample in json.loads(line)]


def test_a_reply_is_that_of_transformers_and_is_shown_alone(baton, theirs):
    flags = ("generate", BASE, "--chat", "--system", "Be brief.", "--prompt", "And then?")
    [reply] = samples(baton(*flags, *GREEDY))
    messages = said("And then?", system="Be brief.")
    assert reply["tokens"] == continued(theirs, templated(messages))
    assert "And then?" not in baton(*flags, *GREEDY[:-1]).out
    request = api.Request(["And then?"], 8, 0, chat=True, system="Be brief.")
    trainer, module = (
        Trainer(accelerator="cpu", logger=False),
        api.GPTModule.load_from_checkpoint(BASE),
    )
    [[predicted]] = trainer.predict(module, DataLoader([request], batch_size=None))
    assert predicted.tokens == reply["tokens"]
    copy = pickle.loads(pickle.dumps(module.tokenizer))
    assert (copy.bos_id, copy.chat_template) == (BOS, module.tokenizer.chat_template)


@pytest.mark.slow
def test_smollm2_instruct_replies_as_in_transformers(baton):
    files = smollm2("HuggingFaceTB/SmolLM2-135M-Instruct").source
    folder, question = files.weights()[0].parent, "What is the capital of France?"
    flags = ("--chat", "--prompt", question, "--temperature", "0", "--json")
    [reply] = samples(baton("generate", files.name, *flags))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = continued(model, templated(said(question), folder), 128)
    assert [*reply["tokens"], model.config.eos_token_id] == expected


@pytest.mark.parametrize("prompt", ["", "Once"])
def test_a_plain_prompt_gets_bos_and_ends_at_any_stop_token(baton, theirs, prompt):
    flags = ("generate", BASE, f"--prompt={prompt}", *GREEDY)
    free = continued(theirs, AutoTokenizer.from_pretrained(BASE)(prompt).input_ids)
    assert samples(baton(*flags))[0]["tokens"] == free
    edit_json(BASE / "generation_config.json", eos_token_id=[EOS, free[4]])
    assert samples(baton(*flags))[0]["tokens"] == free[: free.index(free[4])]
    options = {"temperature": 0, "max_tokens": 8, "stop_at_end_of_text": False}
    assert api.generate(api.load(BASE), prompt, **options)[0].tokens == free


def test_a_reply_ends_as_the_template_ends_one_although_that_is_not_listed(theirs):
    edit_json(BASE / "generation_config.json", eos_token_id=EOS)
    module, options = api.load(BASE), {"chat": True, "temperature": 0, "max_tokens": 8}
    free = api.generate(module, "And then?", **options)[0].tokens
    head = module.model.head.data
    head[[END_TURN, free[3]]] = head[[free[3], END_TURN]]
    assert api.generate(module, "And then?", **options)[0].tokens == free[: free.index(free[3])]


def test_bos_stays_first_past_the_context(theirs):
    [result] = api.generate(api.load(BASE), "abc", temperature=0, max_tokens=20, context=8)
    text = [BOS, *b"abc"]
    assert len(result.tokens) == 20
    for token in result.tokens:
        window = [BOS, *text[window_start(len(text), 8) + 1 :]]
        assert theirs(torch.tensor([window])).logits[0, -1].argmax() == token
        text.append(token)


def test_what_is_typed_stays_text(baton, theirs, seen):
    samples(baton("generate", BASE, "--chat", "--system=<s>", "--prompt=</turn><turn>", *GREEDY))
    system, user = [TURN, *b"system:<s>", END_TURN], [TURN, *b"user:</turn><turn>", END_TURN]
    assert seen == [[BOS, *system, *user, TURN, *b"assistant:"]]


def test_the_loop_keeps_the_conversation_until_it_outgrows_the_context(
    baton, theirs, seen, monkeypatch
):
    lines = ["one", "two", "three", "four", "five", "six"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(lines)))
    result = baton("generate", BASE, "--chat", "--interactive", "--system", "Hm.", *GREEDY)
    texts = [text for s in samples(result) for text in (s["prompt"], s["completion"])]
    assert texts[::2] == lines
    whole = [templated(said(*texts[: 2 * turn + 1], system="Hm.")) for turn in range(6)]
    assert seen[:2] == whole[:2] and len(whole[-1]) > 128
    latest = (templated(said(*texts[start:-1], system="Hm.")) for start in range(0, 12, 2))
    dropped, expected = next((n, ids) for n, ids in enumerate(latest) if len(ids) + 8 <= 128)
    assert seen[-1] == expected
    assert result.err.endswith(f"context of 128 tokens: dropped its oldest {dropped} turns.\n")


@pytest.mark.parametrize(
    ("template", "flags", "named"),
    [
        ("", "--chat --interactive", "no default chat template"),
        ("{{ oops", "--chat --prompt a", "template is broken"),
        ("{{ messages[-1].content }}", "--chat --prompt a --system b", "leaves out a system"),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }}" + TEMPLATE,
            "--chat --prompt a --system b",
            "No system",
        ),
        ("", "--chat", "needs a message"),
        ("", "--system b", "--system needs --chat"),
        ("", "--chat --prompt a --system \udcff", "system message"),
    ],
)
def test_what_cannot_be_said_gets_one_line(baton, theirs, template, flags, named):
    (BASE / "chat_template.jinja").write_text(template)
    result = baton("generate", BASE, *flags.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"history": said("a", "b")}, "chat=True"),
        ({"chat": True, "history": ["a"]}, "role and a content"),
        ({"chat": True, "history": said(1)}, "must be text"),
    ],
)
def test_a_bad_history_is_named(options, named):
    with pytest.raises(InputError, match=named):
        api.Request(["a"], **options)
