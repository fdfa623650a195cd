"""Sampling, scoring and exporting on a GPU give what they give on the CPU, and move nothing."""

import io
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from baton import api
from baton.training.module import GPTModule
from tests.conftest import call_baton
from tests.models.tiny import save_instruct, save_tiny

pytestmark = pytest.mark.gpu

GREEDY = ("--temperature", "0", "--max_tokens", "8", "--json")


def test_the_commands(gpus, baton, trained_run):
    Path("prompts.txt").write_text("def \nimport os, sys\n")
    generate = ["generate", trained_run, "--prompts", "prompts.txt", *GREEDY]
    assert gpus.baton(*generate, "--device", "cuda").stdout == baton(*generate).out

    save_tiny(Path("gpt2"), "gpt2")
    for model, dtype, tolerance in ((trained_run, "bfloat16", 0.05), ("gpt2", "float32", 1e-3)):
        evaluate = ["eval", model, "--data", "prompts.txt", "--json"]
        found = json.loads(gpus.baton(*evaluate, "--device", "cuda", "--dtype", dtype).stdout)
        expected = json.loads(baton(*evaluate).out)
        assert found["loss"] == pytest.approx(expected["loss"], abs=tolerance)

    gpus.baton("export", trained_run, "there")
    assert baton("export", trained_run, "here").code == 0
    assert (
        Path("there/model.safetensors").read_bytes() == Path("here/model.safetensors").read_bytes()
    )


def test_a_chat_past_the_context(gpus, baton):
    save_instruct(Path("instruct"))
    Path("prompts.txt").write_text("Hi\nA message that is too long to be seen whole\n")
    chat = [
        "generate",
        "instruct",
        "--chat",
        "--prompts",
        "prompts.txt",
        "--context",
        "32",
        *GREEDY,
    ]
    expected = baton(*chat).out
    assert len(json.loads(expected)) == 2
    assert gpus.baton(*chat, "--device", "cuda").stdout == expected


def generate_from_python(run):
    def sample(module, **options):
        return api.generate(module, ["def ", "a"], max_tokens=4, seed=1, **options)

    def addresses(module):
        return [(p.device, p.data_ptr()) for p in module.parameters()]

    module, last = api.load(run), torch.device("cuda", torch.cuda.device_count() - 1)
    expected = sample(module, accelerator="cpu")
    assert sample(module) == expected and module.device.type == "cpu"
    assert sample(module.to(last)) == expected and module.device == last
    before = addresses(module)
    with torch.autocast("cuda", torch.bfloat16):
        tokens = torch.zeros(1, 8, dtype=torch.long, device=last)
        assert module.model.hidden(tokens).dtype == torch.bfloat16  # what the output head gets
        assert [len(result.tokens) for result in sample(module)] == [4, 4]
    assert sample(module) == expected and addresses(module) == before
    assert sample(module, accelerator="cpu") == expected and module.device == last


def test_api_generate_leaves_a_module_where_it_is(gpus, trained_run):
    gpus.call(generate_from_python, trained_run)


def answer_three_prompts(run):
    devices, predict_step = [], GPTModule.predict_step

    def noting(module, *args):
        devices.append(module.device.type)
        return predict_step(module, *args)

    sys.stdin = io.StringIO("a\nb\nc\n")
    with (
        mock.patch.object(GPTModule, "predict_step", noting),
        mock.patch.object(GPTModule, "cpu", side_effect=AssertionError("moved to the host")),
    ):
        result = call_baton("generate", run, "--interactive", "--top_p", "0.9", "--max_tokens", "2")
    assert (result.code, devices) == (0, ["cuda"] * 3), result.err


def test_the_prompt_loop_keeps_the_weights_on_the_gpu(gpus, trained_run):
    gpus.call(answer_three_prompts, trained_run)
