"""The chunked loss, for networks that are not Baton's."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from baton.errors import InputError
from baton.models import loss
from baton.models.network import Tokens
from baton.models.transformers_model import CausalModel
from baton.training.batches import micro_batches
from tests.models.tiny import VOCAB, around, random_tokens, save_tiny
from tests.own_code.mine import Layer

ROWS, LENGTH, CHUNK = 3, 20, 8


class MostLogits(TorchDispatchMode):
    """Notes the most tokens whose logits any operation has made."""

    tokens = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **kwargs or {})
        is_real = isinstance(made, torch.Tensor) and not made.is_meta
        is_of_tokens = is_real and made.shape[:-1] in ((ROWS, LENGTH), (ROWS * LENGTH,), (CHUNK,))
        if is_of_tokens and made.shape[-1] >= VOCAB:
            self.tokens = max(self.tokens, made.shape[:-1].numel())
        return made


def most_logits_for_the_true_gradient(module, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", CHUNK * 320)
    tokens = random_tokens(ROWS, LENGTH + 1)
    batch = Tokens(tokens[:, :-1], tokens[:, 1:].clone())
    batch.targets[0, :11] = loss.IGNORE
    network, weights = around(module), [p for p in module.parameters() if p.requires_grad]
    logits = network.logits(batch.inputs).flatten(0, 1)
    expected = F.cross_entropy(logits, batch.targets.flatten(), reduction="sum")
    with MostLogits() as most:
        found = network.training_loss(batch)
    torch.testing.assert_close(found, expected)
    assert_same_gradients(found, expected, weights)

    expected = -F.cross_entropy(logits, batch.targets.flatten(), reduction="none")
    with most:
        found = network.log_probs(batch).flatten()
        factors = torch.linspace(-1, 1, ROWS * LENGTH)
        weighted = torch.autograd.grad(found @ factors, weights)
    torch.testing.assert_close(found, expected)
    expected = torch.autograd.grad(expected @ factors, weights)
    torch.testing.assert_close(weighted, expected, atol=1e-4, rtol=1e-4)
    return most.tokens


def assert_same_gradients(found, expected, weights):
    gradients = [torch.autograd.grad(x, weights, retain_graph=True) for x in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("is_compiled", "chunks"), [(False, [8, 8, 1]), (True, [8, 8, 8])])
def test_only_scored_targets_get_logits(monkeypatch, is_compiled, chunks):
    """A compiled loss gets whole chunks, or each count would be another graph."""
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", CHUNK * 320)
    sizes, token_losses = [], loss._token_losses

    def noting(logits, *rest):
        sizes.append(len(logits))
        return token_losses(logits, *rest)

    monkeypatch.setattr(loss, "_token_losses", noting)
    network, tokens = around(Net(lambda head, x: head(x))), random_tokens(ROWS, LENGTH)
    if is_compiled:
        network.chunk_loss = lambda *arguments: loss.chunk_loss(*arguments)
    targets = torch.full_like(tokens, loss.IGNORE)
    targets[1, 3:] = tokens[0, 3:]
    expected = F.cross_entropy(network.logits(tokens)[1, 3:], tokens[0, 3:], reduction="sum")
    torch.testing.assert_close(network.training_loss(Tokens(tokens, targets)), expected)
    assert sizes == chunks


def test_a_count_of_scored_targets_does_not_outlive_them():
    tokens = random_tokens(ROWS, LENGTH)
    (batch, _), _ = micro_batches(Tokens(tokens, tokens), 2, ROWS, scored_by_row=(4, 5, 6))
    assert batch.scored_count == 9 and replace(batch, targets=batch.inputs).scored_count is None


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 0.7}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("phi", {}),  # its head has a bias
    ],
)
def test_a_model_of_transformers_keeps_its_caps_and_scales(tmp_path, monkeypatch, family, changes):
    module = CausalModel.around(save_tiny(tmp_path, family, **changes))
    assert most_logits_for_the_true_gradient(module, monkeypatch) == CHUNK


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Net(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.tokens, self.layers = nn.Embedding(VOCAB, 8), nn.ModuleList([Layer(8)])
        self.head, self.ending = nn.Linear(8, 320), ending

    def forward(self, tokens):
        return self.ending(self.head, self.layers[0](self.tokens(tokens)))


def measured_first(head, x):
    logits = head(x)
    with torch.no_grad():
        logits.max()
    return logits


@pytest.mark.parametrize(
    ("ending", "is_chunked"),
    [
        (lambda head, x: head(x), True),
        (lambda head, x: {"logits": 2 * torch.tanh(head(x)[..., :VOCAB].float() / 2)}, True),
        (lambda head, x: head(x).log_softmax(-1), False),
        (lambda head, x: head(x) * x[..., :1], False),
        (lambda head, x: head(x).mul_(2), False),
        (lambda head, x: Doubled.apply(head(x).clone()), False),
        (lambda head, x: checkpoint(head, x, use_reentrant=False), True),
        (measured_first, False),
    ],
)
def test_whatever_a_users_network_does_to_its_logits_is_kept(monkeypatch, ending, is_chunked):
    most = most_logits_for_the_true_gradient(Net(ending), monkeypatch)
    assert most == (CHUNK if is_chunked else ROWS * LENGTH)


@pytest.mark.parametrize("hooked", ["", "head"])
def test_a_hook_gets_the_real_logits(monkeypatch, hooked):
    module = Net(lambda head, x: head(x))
    module.get_submodule(hooked).register_forward_hook(lambda *call: call[2].flip(-1))
    assert most_logits_for_the_true_gradient(module, monkeypatch) == ROWS * LENGTH


@pytest.mark.parametrize("frozen", ["head.weight", "head", "tokens layers"])
def test_a_frozen_part_is_left_out_of_the_gradient(monkeypatch, frozen):
    module = Net(lambda head, x: head(x))
    for name, weight in module.named_parameters():
        weight.requires_grad_(not name.startswith(tuple(frozen.split())))
    assert most_logits_for_the_true_gradient(module, monkeypatch) == CHUNK


def test_the_head_computes_in_the_dtype_in_which_it_was_called():
    def with_z_loss(head, x):
        logits = head(x)
        with torch.autocast("cpu", enabled=False):
            return logits, logits.float().logsumexp(-1).square().mean()

    module, tokens = Net(with_z_loss), random_tokens(2, 5)
    with torch.autocast("cpu", torch.bfloat16):
        found = around(module).with_logits(tokens, None, lambda logits, z_loss: z_loss)
        assert found == module(tokens)[1]


def test_a_function_that_would_lose_the_gradient_is_refused(monkeypatch):
    with pytest.raises(InputError, match="clone"):
        most_logits_for_the_true_gradient(Net(lambda head, x: Doubled.apply(head(x))), monkeypatch)
