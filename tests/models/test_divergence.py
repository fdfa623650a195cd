"""The loss against a teacher, chunk by chunk, beside the formula on the full logits."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from baton.config.schema import ModelConfig
from baton.models import cost
from baton.models.gpt import GPT
from baton.models.network import Tokens
from baton.models.transformers_model import CausalModel
from baton.training.objectives.distill import Distill
from tests.models.tiny import VOCAB, around, random_tokens, save_tiny

SHAPE = ModelConfig(32, 2, 4, 2, None, 48, VOCAB, init_std=0.2)
TEMPERATURE, ALPHA = 2.0, 0.7


class Plain(nn.Module):
    """It has no blocks, so it makes all of its logits."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCAB, VOCAB)

    def forward(self, tokens, positions=None):
        return self.table(tokens)


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setitem(cost.CHUNK_LOGITS, "cpu", 2**13)  # chunks of 16 tokens, the last one short

    def family(name, **changes):
        return CausalModel.around(save_tiny(tmp_path / name, name, **changes))

    makers = {
        "gpt": lambda seed: GPT(SHAPE, seed),
        "padded": lambda seed: GPT(replace(SHAPE, vocab_size=300, tie_embeddings=False), seed),
        "capped": lambda seed: family("gemma2", head_dim=8, final_logit_softcapping=0.7 + seed),
        "biased": lambda seed: family("phi"),
        "experts": lambda seed: family("mixtral", num_local_experts=4).train(),
        "plain": lambda seed: Plain(),
    }
    return lambda kind, seed: around(makers[kind](seed))


def packed_batch():
    tokens = random_tokens(3, 15)
    targets = tokens[:, 1:].clone()
    targets[0, :9] = targets[2, 5:] = -100
    positions = torch.cat([torch.arange(5), torch.arange(9)]).expand(3, -1)
    return Tokens(tokens[:, :-1], targets, positions)


def objective_with(teacher):
    objective = Distill("teacher", TEMPERATURE, ALPHA)
    objective.setup(lambda *_: teacher)
    return objective


def by_the_formula(student, teacher, batch):
    scored = batch.targets != -100
    found = student.logits(batch.inputs, batch.positions)[scored].double()
    taught = teacher.logits(batch.inputs, batch.positions)[scored].double().detach()
    wanted = (taught[:, : found.shape[1]] / TEMPERATURE).softmax(1)
    softened = (found / TEMPERATURE).log_softmax(1)[:, : wanted.shape[1]]
    divergence = (wanted * (wanted.log() - softened)).sum()
    cross_entropy = -found.log_softmax(1).gather(1, batch.targets[scored][:, None]).sum()
    return divergence, cross_entropy


@pytest.mark.parametrize(
    ("students", "teachers"),
    [
        *(("gpt", "gpt"), ("gpt", "padded"), ("padded", "gpt"), ("capped", "capped")),
        *(("biased", "capped"), ("experts", "biased"), ("plain", "gpt"), ("gpt", "plain")),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_the_full_logits(network, students, teachers):
    student, teacher, batch = network(students, 0), network(teachers, 1), packed_batch()
    divergence, cross_entropy = by_the_formula(student, teacher, batch)
    expected = ALPHA * TEMPERATURE**2 * divergence + (1 - ALPHA) * cross_entropy
    if students == "experts":
        balancing_loss = student.module(batch.inputs, batch.positions)[1]
        expected = expected + balancing_loss * (batch.targets != -100).sum()
    weights = list(student.module.parameters())
    gradients = torch.autograd.grad(expected, weights)

    objective = objective_with(teacher)
    scores = objective.score(student, batch)
    scores.loss.backward()
    assert scores.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert {name: value.item() for name, value in scores.metrics.items()} == pytest.approx(
        {"divergence": divergence.item(), "cross_entropy": cross_entropy.item()}, rel=1e-4
    )
    torch.testing.assert_close([each.grad for each in weights], gradients, atol=1e-4, rtol=1e-4)
    assert all(each.grad is None for each in teacher.module.parameters())

    with torch.no_grad():
        validated, count = objective.validate(student, batch)
    assert count == 24 and validated.loss.item() == pytest.approx(cross_entropy.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["gpt", "capped"])
def test_no_tensor_has_all_of_either_models_logits(network, kind):
    student, objective, batch = network(kind, 0), objective_with(network(kind, 1)), packed_batch()
    with torch.profiler.profile(record_shapes=True) as profile:
        objective.score(student, batch).loss.backward()
    shapes = {
        tuple(shape)
        for event in profile.events()
        if event.name in ("aten::_softmax", "aten::_log_softmax", "aten::tanh", "aten::index")
        for shape in event.input_shapes
    }
    assert {shape[:-1] for shape in shapes if shape[-1:] == (VOCAB,)} == {(16,), (10,)}
