"""Projections that share a product: the same numbers and memory, and nothing of a user's lost."""

import copy

import pytest
import torch
from torch import nn, profiler

from baton.config.schema import Config, ModelConfig, TrainerConfig
from baton.models.gpt import GPT, rotation
from baton.parallel.dims import ParallelDims
from baton.parallel.parallelize import Placement
from baton.training.module import GPTModule
from tests.models.tiny import around, placed

pytestmark = pytest.mark.gpu

CONFIG = ModelConfig(32, 2, 2, 2, mlp_dim=96, vocab_size=64)


def two_models():
    """An eager one and a compiled one."""
    eager, compiled = GPT(CONFIG).cuda(), GPT(CONFIG).cuda()
    two_ranks = ParallelDims(replicate=2)  # so that each block is a graph by itself
    Placement.of(TrainerConfig(compile=True), torch.device("cuda"), two_ranks).compile(
        around(compiled)
    )
    return eager, compiled


def products(work):
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as profile:
        work()
    found = [event for event in profile.events() if event.name == "aten::mm"]
    return sum(event.cpu_parent not in found for event in found)


def assert_same_gradients(*models):
    tokens = torch.arange(2 * 256, device="cuda").view(2, 256) ** 2 % 61
    for model in models:
        model(tokens, tokens.roll(1, 1)).backward()
    gradients = [{k: p.grad.cpu() for k, p in model.named_parameters()} for model in models]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def check_a_stock_block():
    eager, compiled = two_models()
    assert_same_gradients(eager, compiled)
    x = torch.ones(2, 256, 32, device="cuda", requires_grad=True)
    rope, kept = rotation(CONFIG, torch.arange(256, device="cuda")[None]), {}
    assert products(lambda: eager.blocks[0](x, rope).sum().backward()) == 21
    assert products(lambda: compiled.blocks[0](x, rope).sum().backward()) == 12

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compiled.blocks[0](x, rope)
    for given in (x, *rope, *compiled.parameters()):
        kept.pop(given.untyped_storage().data_ptr(), None)
    # For each token: q, k, v, attention's result and its projection, gate, up, and a few sums.
    assert sum(kept.values()) <= 4 * 2 * 256 * (5 * 32 + 2 * 96 + 4)


class Adapted(nn.Module):
    """Like a LoRA wrapper, it still shows the weight that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) + x.sum(-1, keepdim=True)


def check_changed_layers():
    """Only the second block is changed, so the first one's graph must not serve for it."""

    def hook(block):
        block.attention.k.register_forward_hook(lambda layer, inputs, output: 9 * output)

    def wrap_and_patch(block):
        block.attention.v, up = Adapted(block.attention.v), block.mlp.up
        up.forward = lambda x: 9 * x @ up.weight.T

    for change in (hook, wrap_and_patch):
        models = two_models()
        for model in models:
            change(model.blocks[1])
        assert_same_gradients(*models)


@pytest.mark.parametrize("check", [check_a_stock_block, check_changed_layers])
def test_a_compiled_block(gpus, check):
    gpus.call(check)


def check_one_graph():
    """A hook on a block may read from the device, and a copy computes with its own weights."""
    eager, cuda, seen = GPT(CONFIG).cuda(), torch.device("cuda"), []
    network = placed(CONFIG, Placement.of(TrainerConfig(compile=True), cuda, ParallelDims()))
    model, twin = network.module, copy.deepcopy(GPTModule(Config(), None, network, None)).model
    assert_same_gradients(eager, model)
    model.blocks[1].register_forward_hook(lambda *call: seen.append(call[2].sum().item()))
    assert_same_gradients(eager, model)
    assert len(seen) == 1
    assert_same_gradients(GPT(CONFIG).cuda(), twin)


def test_all_blocks_in_one_graph(gpus):
    gpus.call(check_one_graph)
