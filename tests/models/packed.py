"""Packed rows, and users' classes that keep documents apart or do not."""

import json

import torch
import torch.nn.functional as F
from torch import nn

from baton.config.schema import ModelConfig
from baton.models.gpt import GPT, Attention, Block
from baton.models.mask import DocumentMask
from tests.models.tiny import VOCAB, random_tokens

MASKED = "datamodule.mask_documents=true"
# Each row's documents. They end on, beside and far from the edges of flex attention's tiles.
LENGTHS = [[420], [1, 126, 1, 1, 291], [128, 257, 35], [5, 400, 15]]


def positions_of(lengths):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])


def short_documents(folder):
    """An override for a corpus of which every row of 32 bytes holds a boundary or several."""
    path = folder / "short.jsonl"
    texts = (" ".join(str(n * k % 97) for k in range(1 + n % 9)) for n in range(300))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return f"datamodule.path={path}"


def small_gpt(head_dim=8):
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "mlp_dim": 64}
    return GPT(ModelConfig(**sizes, head_dim=head_dim, vocab_size=VOCAB, init_std=0.2))


def assert_packed_is_alone(model, device="cpu"):
    """In the logits, and in every weight's gradient."""
    positions = positions_of(LENGTHS).to(device)
    tokens = random_tokens(*positions.shape).to(device)
    packed = model.to(device)(tokens, positions=positions)
    documents = tokens.flatten().split([n for row in LENGTHS for n in row])
    with torch.compiler.set_stance("force_eager"):
        alone = torch.cat([model(each[None]) for each in documents], 1).view_as(packed)
        assert (model(tokens) - alone).abs().max() > 1
    torch.testing.assert_close(packed.cpu(), alone.cpu(), atol=2e-4, rtol=0)
    found, expected = (
        [each.cpu() for each in torch.autograd.grad(x.square().mean(), [*model.parameters()])]
        for x in (packed, alone)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


class DeafAttention(Attention):
    def forward(self, x, rope, cache):
        return super().forward(x, rope, None)


class CachelessAttention(Attention):
    def forward(self, x, rope, cache):
        assert cache is None, "no cache here"
        return super().forward(x, rope, cache)


class GpuAttention(Attention):
    def forward(self, x, rope, cache):
        if not x.is_cuda:
            raise RuntimeError("this kernel needs a GPU")
        return super().forward(x, rope, cache)


class LeakyGpuAttention(GpuAttention):
    def forward(self, x, rope, cache):
        return super().forward(x, rope, cache) + x.flip(1)


class LateLeak(Block):
    """Only the last layer looks at the token before, through a gate that starts shut."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gate = nn.Parameter(torch.zeros(())) if layer == config.n_layers - 1 else 0

    def before(self, x, cache):
        return F.pad(x, (0, 0, 1, -1))

    def forward(self, x, rope, cache=None):
        return super().forward(x + self.gate * self.before(x, cache), rope, cache)


class Shifting(LateLeak):
    def before(self, x, cache):
        return super().before(x, cache) * (1 if cache is None else cache.positions[..., None] > 0)


class Packing(nn.Module):
    def __init__(self, vocab_size, seq_len, restarts=True, masks=True):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab_size, 16), nn.Embedding(seq_len, 16)
        self.head, self.restarts, self.masks = nn.Linear(16, vocab_size), restarts, masks

    def forward(self, tokens, positions=None):
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        positions = places if positions is None else positions
        x = (self.tokens(tokens) + self.places(positions if self.restarts else places))[:, None]
        mask = DocumentMask(positions if self.masks else places)
        return self.head((x + mask.attend(0, x, x, x))[:, 0])
