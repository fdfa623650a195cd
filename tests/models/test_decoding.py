"""A KV cache for a user's parts and for `transformers`, wherever it gives the same tokens."""

import pytest
import torch
import torch.nn.functional as F

from baton.config.schema import ModelConfig
from baton.inference.sampling import continue_texts
from baton.models.decoding import UncachedDecoder
from baton.models.gpt import GPT, Attention
from baton.models.transformers_model import CausalModel
from tests.models.packed import CachelessAttention, DeafAttention
from tests.models.tiny import VOCAB, around, save_tiny
from tests.own_code.mine import BusyBlock, DoubledAttention, TanhMLP

PROMPTS = [[1], [5, 6, 7], list(range(20, 31))]


def assert_as_uncached(network, prompts, context):
    """The second row ends early, and the others outgrow the context."""

    def logits_seen():
        seen = []

        def choose(logits):
            seen.append(logits[[0, -1]] if len(seen) > 3 else logits)
            chosen = (torch.arange(len(logits)) + 7 * len(seen)) % VOCAB
            chosen[1:-1] = VOCAB if len(seen) > 3 else 3
            return chosen

        options = {"max_tokens": 20, "context": context, "stop_ids": [VOCAB], "bos_id": None}
        list(continue_texts(network, prompts, choose, **options))
        return seen

    cached = logits_seen()
    network.decoder = lambda *_: UncachedDecoder(network.logits, network.device)
    torch.testing.assert_close(cached, logits_seen(), atol=2e-4, rtol=0)
    del network.decoder


@torch.no_grad()
def is_cached(network, rows=3):
    return not isinstance(network.decoder(rows, 16), UncachedDecoder)


class TwiceAttention(Attention):
    def forward(self, x, rope, cache):
        return super().forward(x, rope, cache) - super().forward(x.flip(-1), rope, cache)


class WindowedWithoutACache(Attention):
    def forward(self, x, rope, cache):
        return super().forward(x, rope, cache or self)

    def attend(self, layer, q, k, v):
        seen = torch.ones(q.shape[2], q.shape[2]).tril().triu(-11).bool()
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


@pytest.mark.parametrize(
    ("name", "part", "has_cache"),
    [
        ("mlp", TanhMLP, True),
        ("attention", DoubledAttention, True),
        ("attention", TwiceAttention, True),
        ("attention", DeafAttention, False),
        ("attention", CachelessAttention, False),
        ("attention", WindowedWithoutACache, False),
        ("block", BusyBlock, False),
    ],
)
def test_the_gpt_with_a_users_part(name, part, has_cache):
    node = {"_target_": f"{part.__module__}.{part.__name__}"}
    config = ModelConfig(32, 2, 4, 2, mlp_dim=64, vocab_size=VOCAB, init_std=0.2, **{name: node})
    network = around(GPT(config).eval())
    assert is_cached(network) == has_cache
    assert_as_uncached(network, PROMPTS, 16)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"max_position_embeddings": 16}),
        ("mistral", {"sliding_window": 6}),
        ("mixtral", {}),
        ("bloom", {}),
        ("mamba", {}),
    ],
)
def test_a_model_of_transformers(tmp_path, family, changes):
    network = around(CausalModel.around(save_tiny(tmp_path, family, **changes)).eval())
    assert is_cached(network, rows=1) and is_cached(network)
    for prompts in (PROMPTS, PROMPTS[-1:]):
        assert_as_uncached(network, prompts, 16)
