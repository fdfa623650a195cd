"""The network and its fused loss against `transformers`, on the same weights."""

import pytest
import torch
import torch.nn.functional as F

from baton.inference.pretrained import open_pretrained
from baton.models import loss
from baton.models.hf.llama import parameter_name
from tests.models.tiny import VARIANTS, VOCAB, random_tokens, save_tiny


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk_tokens", [7, 1000])
def test_logits_loss_and_gradients_match(tmp_path, monkeypatch, variant, chunk_tokens):
    reference = save_tiny(tmp_path, **VARIANTS[variant])
    model = open_pretrained(tmp_path).load().module
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", chunk_tokens * len(model.embedding))
    tokens = random_tokens(3, 41)
    inputs, targets = tokens[:, :-1], tokens[:, 1:].clone()
    targets[0, :16] = targets[2, -5:] = loss.IGNORE  # whole chunks and parts of chunks

    logits = reference(inputs).logits
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    expected.backward()
    actual = model(inputs, targets) / (targets != loss.IGNORE).sum()
    actual.backward()

    torch.testing.assert_close(model(inputs), logits, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(actual, expected)
    theirs = dict(reference.named_parameters())
    for name, parameter in model.named_parameters():
        gradient = theirs.pop(parameter_name(name)).grad
        torch.testing.assert_close(parameter.grad[: len(gradient)], gradient, atol=1e-6, rtol=1e-4)
        assert not parameter.grad[len(gradient) :].any()
    assert not theirs


def test_padding_rows_are_never_scored(tmp_path):
    save_tiny(tmp_path)
    model = open_pretrained(tmp_path).load().module
    tokens = random_tokens(2, 9)
    before = model(tokens[:, :-1], tokens[:, 1:])
    assert len(model.head) > VOCAB
    model.head.data[VOCAB:].normal_(std=100)
    assert model(tokens[:, :-1], tokens[:, 1:]) == before
    assert model(tokens).shape[-1] == VOCAB
