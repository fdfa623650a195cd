import math

import pytest
import torch
import torch.nn.functional as F

from baton.errors import InputError
from baton.inference.pretrained import open_pretrained
from baton.inference.scored_model import ScoredModel
from baton.inference.scoring import score, windows
from baton.models.loss import IGNORE
from baton.models.network import Tokens
from baton.models.transformers_model import TransformersNetwork
from tests.models.tiny import save_tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("length", [0, 1, 2, 8, 9, 10, 17, 30])
@pytest.mark.parametrize("stride", [1, 3, 8])
def test_every_token_but_the_first_is_scored_once(length, stride):
    parts = list(windows(torch.arange(length), torch.arange(length), 100, 8, stride))
    scored = [t for part in parts for t in part.targets.tolist() if t != IGNORE]
    assert scored == list(range(1, length))
    assert all(len(part.inputs) == len(part.targets) <= 8 for part in parts)


@pytest.mark.parametrize("stride", [16, 5])
def test_the_score_equals_one_token_at_a_time(tmp_path, stride):
    reference = save_tiny(tmp_path)
    documents = ["Ünequal documents share a batch, with padding.", "", "x", "short"]
    losses = []
    for text in documents:
        ids = torch.tensor(list(text.encode()))
        for target in range(1, len(ids)):
            start = max(0, math.ceil((target - 16) / stride)) * stride
            logits = reference(ids[None, start:target]).logits[0, -1]
            losses.append(F.cross_entropy(logits, ids[target]).item())
    text_bytes = len((documents[0] + documents[3]).encode())
    ours = open_pretrained(tmp_path).load()
    for network in (ours, TransformersNetwork.published(str(tmp_path), torch.float32)):

        def model(inputs, targets, network=network):
            return network.cross_entropy(Tokens(inputs, targets))

        result = score(model, str.encode, documents, context=16, stride=stride, device=CPU)
        assert result.tokens == len(losses)
        assert result.loss == pytest.approx(sum(losses) / len(losses), abs=1e-5)
        assert result.perplexity == pytest.approx(math.exp(result.loss))
        assert result.bits_per_byte == pytest.approx(sum(losses) / math.log(2) / text_bytes, 1e-5)


def test_a_masked_model_is_no_baseline(tmp_path):
    save_tiny(tmp_path, "bert")
    with pytest.raises(InputError, match="not a causal"):
        ScoredModel(str(tmp_path), trust_code=False).load(CPU, torch.float32, None)
