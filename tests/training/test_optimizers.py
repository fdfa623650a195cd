import copy

import pytest
import torch

from baton.config.schema import ModelConfig, OptimizerConfig, SchedulerConfig
from baton.models import cost
from baton.models.gpt import GPT
from baton.models.init import initial_rows
from baton.training.optim.muon import orthogonalise
from baton.training.optim.optimizers import build_optimizer, lr_factor

SHAPE = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "mlp_dim": 48, "vocab_size": 640}


def make_model(**changes):
    return GPT(ModelConfig(**SHAPE | changes))


@pytest.mark.parametrize(
    ("name", "floor", "expected"),
    [
        ("cosine", 0.1, {1: 0.1, 10: 1, 55: 0.55, 100: 0.1}),
        ("linear", 0.2, {5: 0.5, 55: 0.6, 100: 0.2}),
        ("wsd", 0.0, {10: 1, 50: 1, 51: 50 / 51, 100: 1 / 51}),
        ("constant", 0.1, {2: 0.2, 100: 1}),
    ],
)
def test_schedules(name, floor, expected):
    config = SchedulerConfig(name, warmup_steps=10, min_lr_ratio=floor, decay_fraction=0.5)
    assert {step: lr_factor(config, step, 100) for step in expected} == pytest.approx(expected)


def test_warm_up_may_outlast_the_run():
    assert lr_factor(SchedulerConfig(warmup_steps=50), 5, 5) == 0.1


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalising_brings_singular_values_near_one(shape):
    matrices = 7 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert (torch.linalg.svdvals(orthogonalise(matrices)) - 1).abs().max() < 0.35


def test_muon_follows_torchs_muon_and_adamw():
    ours = make_model()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    config = OptimizerConfig("muon", lr=0.02, weight_decay=0.1)
    norms = [p for p in theirs.parameters() if p.ndim == 1]
    groups = [{"params": [theirs.embedding]}, {"params": norms, "weight_decay": 0}]
    optimizers = [
        build_optimizer(ours, config),
        torch.optim.Muon([p for p in theirs.blocks.parameters() if p.ndim == 2], 0.02, 0.1),
        torch.optim.AdamW(groups, config.adamw_lr, (0.9, 0.95), weight_decay=0.1),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn(mine.shape, generator=generator)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, first in zip(*(m.parameters() for m in (ours, theirs, start)), strict=True):
        assert (mine - other).norm() < 0.05 * (other - first).norm()  # torch's iterates in bf16


def test_initial_weights_do_not_depend_on_the_shard():
    model = make_model(vocab_size=600)
    for rows in (range(1), range(250, 515), range(590, 640), range(640, 640)):
        part = initial_rows(model.config, 0, "embedding", model.embedding.shape, rows)
        assert torch.equal(part, model.embedding[rows.start : rows.stop])
    assert not model.embedding[600:].any() and model.embedding[:600].all()


@pytest.mark.parametrize(
    "changes", [{}, {"tie_embeddings": False, "qk_norm": True, "head_dim": 16}]
)
def test_parameters_are_counted_without_a_model(changes):
    model = make_model(**changes)
    assert cost.parameters(model.config) == sum(p.numel() for p in model.parameters())
