"""First weights: of a network that is built in pieces, and of the layers in a user's part."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from baton.config.schema import TRANSFORMERS, Config, ModelConfig
from baton.models import skeleton
from baton.models.gpt import GPT, SwiGLU
from baton.parallel.parallelize import Placement
from baton.training.build import NetworkBuilder
from tests.models.tiny import VOCAB, placed, save_tiny
from tests.own_code.mine import Layer
from tests.support import run_process

ON_CPU = Placement(torch.device("cpu"))


class Deep(nn.Module):
    def __init__(self, vocab_size, quirk=""):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, 64)
        self.layers = nn.ModuleList(Layer(64) for _ in range(4))
        self.head = nn.Linear(64, vocab_size, bias=False)
        self.tokens.weight = self.head.weight
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("ramp", torch.arange(64.0), persistent=False)
        for number, layer in enumerate(self.layers, 1):
            nn.init.normal_(layer.mix.weight, std=number)
        if quirk == "random buffer":
            self.register_buffer("noise", torch.rand(3), persistent=False)
        if quirk == "derived buffer":
            self.first = self.head.weight.detach().clone()
        if quirk == "reads a weight":
            self.scale = float(self.head.weight.detach().norm())
        if quirk == "mixes blocks":
            self.layers[3].mix.weight.data.add_(self.layers[0].mix.weight.data)


def deep(**arguments):
    return ModelConfig(vocab_size=VOCAB, node={"_target_": f"{__name__}.Deep", **arguments})


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(skeleton, "PIECE_PARAMETERS", 4000)


def test_a_large_network_is_never_whole_and_starts_as_its_constructor_says(
    small_pieces, monkeypatch
):
    held, real_parameters = [], skeleton.real_parameters

    def noting(*args):
        held.append(real_parameters(*args))
        return held[-1]

    monkeypatch.setattr(skeleton, "real_parameters", noting)
    builder = NetworkBuilder(Config(model=deep()), None, None)
    assert all(weight.is_meta for weight in builder.network.module.parameters() if weight.ndim)
    module = builder.finish(builder.network.module, ON_CPU).module

    assert [sum("mix.weight" in name for name in piece) for piece in held] == [0, 1, 1, 1, 1]
    assert module.head.weight is module.tokens.weight and 0 < module.head.weight.max() < 0.13
    assert module.gain == 0.5 and module.ramp[-1] == 63
    units = [layer.mix.weight / number for number, layer in enumerate(module.layers, 1)]
    assert all(0.9 < unit.std() < 1.1 for unit in units)
    assert torch.stack(units).flatten(1).corrcoef().triu(1).abs().max() < 0.1


@pytest.mark.parametrize(
    "quirk", ["random buffer", "derived buffer", "reads a weight", "mixes blocks"]
)
def test_a_class_that_needs_its_weights_gets_what_a_whole_build_gives(quirk, monkeypatch):
    whole = placed(deep(quirk=quirk), ON_CPU).module
    monkeypatch.setattr(skeleton, "PIECE_PARAMETERS", 4000)
    found = placed(deep(quirk=quirk), ON_CPU).module
    torch.testing.assert_close(found.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*map(skeleton.other_tensors, (found, whole)), rtol=0, atol=0)


def test_a_model_of_transformers_starts_in_pieces_as_it_does_whole(tmp_path, monkeypatch):
    save_tiny(tmp_path, "gpt2", hidden_size=64, max_position_embeddings=1024)
    config = ModelConfig(vocab_size=VOCAB, node={"_target_": TRANSFORMERS, "name": str(tmp_path)})
    whole = placed(config, ON_CPU).module.state_dict()
    monkeypatch.setattr(skeleton, "PIECE_PARAMETERS", 4000)
    network = placed(config, ON_CPU)
    assert len(network._pieces) == 3
    for name, weight in network.module.state_dict().items():
        assert float(weight.std()) == pytest.approx(float(whole[name].std()), rel=0.1), name


ONE_OF_64_RANKS = """
import resource, sys, torch, torch.distributed as dist
from pathlib import Path
from torch.testing._internal.distributed.fake_pg import FakeStore
from baton.config.schema import Config
from baton.inference.pretrained import ANY_FAMILY, open_pretrained
from baton.parallel.dims import ParallelDims
from baton.parallel.parallelize import Placement
from baton.runs.checkpoints import Checkpoint
from baton.training.build import NetworkBuilder

dist.init_process_group("fake", rank=9, world_size=64, store=FakeStore())
dist.ProcessGroup.set_timeout = lambda *_: None
config = Config(model=ANY_FAMILY)
config.model.vocab_size = 257
placement = Placement.of(config.trainer, torch.device("cpu"), ParallelDims(shard=64))
published = open_pretrained("8b", into=ANY_FAMILY)
for source, checkpoint in (published, None), (None, Checkpoint(Path())):
    builder = NetworkBuilder(config, source, checkpoint)
    network = builder.finish(builder.network.module, placement)
    network.describe(Path())
    assert checkpoint or not any(weight.to_local().any() for weight in network.module.parameters())
    print(sum(weight.to_local().numel() for weight in network.module.parameters()))
    pieces = network._pieces
    del builder, network
print(len(pieces), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def write_sparse_8b(folder):
    """Llama 3's shape in bf16, a file for each tensor. All are zero, and take no room on disk."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128_256, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    for name, weight in weights.items():
        size = 2 * weight.numel()
        entry = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [0, size]}
        header = json.dumps({name: entry}).encode().ljust(256)
        with (folder / f"{name}.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + size)
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.slow
def test_no_rank_holds_a_whole_8b_model_of_transformers_at_its_start_or_a_requeue(workdir):
    write_sparse_8b(Path("8b"))
    done = run_process(sys.executable, "-c", ONE_OF_64_RANKS)
    assert done.returncode == 0, done.stderr
    at_start, at_requeue, pieces, peak_bytes = map(int, done.stdout.split())
    assert at_start == at_requeue == 8_030_261_248 // 64
    assert pieces > 16  # from scratch, it would be drawn in as many
    assert peak_bytes < 4e9  # a quarter of the model in bf16


class Plain(nn.Module):
    def __init__(self, config, sets=False):
        super().__init__()
        self.up, self.down = nn.Linear(config.dim, 256), nn.Linear(256, config.dim)
        if sets:
            self.up.weight.data.mul_(100)


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = nn.ModuleList([Plain(config), Plain(config)])
        self.router = nn.Linear(config.dim, 2)


class Extended(SwiGLU):
    def __init__(self, config):
        super().__init__(config)
        self.after = nn.Linear(config.dim, config.dim)


def mlp(name, **arguments):
    config = ModelConfig(64, 2, 2, 2, vocab_size=64, init_gain=0.11, zero_init=True)
    config.mlp = {"_target_": f"{__name__}.{name}", **arguments}
    return GPT(config).blocks[0].mlp


def test_the_recipes_initialisation_applies_to_a_users_layers_unless_they_set_their_own():
    drawn = pytest.approx(0.11 / 8, rel=0.15)
    plain, own, mixture, extended = (
        mlp("Plain"),
        mlp("Plain", sets=True),
        mlp("Experts"),
        mlp("Extended"),
    )
    assert plain.up.weight.std().item() == drawn and not plain.up.bias.any()
    assert not plain.down.weight.any()
    assert own.up.weight.std() > 1 and own.up.bias.any() and not own.down.weight.any()
    assert not any(expert.down.weight.any() for expert in mixture.experts)
    assert not mixture.experts[0].up.weight.equal(mixture.experts[1].up.weight)
    assert mixture.router.weight.std().item() == drawn
    # Two layers in a row that both started at zero would never learn.
    assert not extended.out.weight.any() and extended.after.weight.std().item() == drawn
