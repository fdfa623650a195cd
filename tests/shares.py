"""Counts what each rank verifies, copies and gathers. As a script, it runs commands in turn."""

import json
import os
import sys
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule
from torch import nn, profiler
from torch.distributed.checkpoint import FileSystemReader

from baton.cli import dispatch
from baton.launch.exits import exit_code
from baton.runs.checkpoints import Checkpoint
from baton.runs.tensors import local
from tests.gpu.watchers import record, recorded

COUNTED = "+callbacks.counted._target_=tests.shares.Counted"


def all_gathers(work):
    """Its result, and how many it made."""
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as profile:
        result = work()
    gathers = [event for event in profile.events() if event.name.startswith("c10d::_allgather")]
    # The pretend NCCL hands each one on to gloo, which is not a second one.
    return result, sum(event.cpu_parent not in gathers for event in gathers)


class Counted(Callback):
    """The all-gathers of each sample, and the bytes that the last save copied to the host."""

    cache_attributes = ("gathers",)

    def on_train_start(self, trainer, module):
        self.gathers, predict = [], module.predict_step

        def counting(request):
            completions, count = all_gathers(lambda: predict(request))
            self.gathers.append(count)
            return completions

        module.predict_step = counting

    def teardown(self, trainer, module, stage):
        copies = [local(t) for part in trainer.writer._copies.values() for t in part.values()]
        assert all(copy.device.type == "cpu" for copy in copies)
        record(trainer, "copied", sum(copy.nbytes for copy in copies))
        record(trainer, "gathers", self.gathers)


class Unalike(LightningModule):
    """Three weights, two of them tied, and state in a weight's shape that is each rank's own."""

    def __init__(self, vocab_size):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocab_size, 4), nn.Linear(4, vocab_size, bias=False)
        self.head.weight, self.gain = self.tokens.weight, nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(4))
        self.last = torch.zeros(4)

    def forward(self, tokens):
        return self.head((self.tokens(tokens) - self.mean.clone() + self.last) * self.gain)

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())
        self.last = self.tokens(batch[0]).detach().mean((0, 1))
        self.mean.add_(self.last)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["last"] = self.last

    def on_load_checkpoint(self, checkpoint):
        self.last = checkpoint["last"]

    def teardown(self, stage):
        record(self.trainer, "state", {k: v.tolist() for k, v in self.state_dict().items()})


def assert_each_byte_was_copied_by_its_writer(run):
    copied = recorded(run, "copied")
    written = [0] * len(copied)
    for index in Path(run).glob("checkpoints/latest/*/.metadata"):
        metadata = FileSystemReader(index.parent).read_metadata()
        for name, tensor in metadata.state_dict_metadata.items():
            sizes = {chunk.offsets: chunk.sizes.numel() for chunk in tensor.chunks}
            for piece, place in metadata.storage_data.items():
                if piece.fqn == name:
                    rank = int(place.relative_path.split("_")[2])
                    written[rank] += sizes[piece.offset] * tensor.properties.dtype.itemsize
    assert copied == written
    assert max(copied) < 1.2 * sum(copied) / len(copied)


def main(commands):
    """Each command's exit code, and the bytes that this rank read to verify."""
    verify, process, results = Checkpoint.verify, psutil.Process(), {}

    def counting(*args, **kwargs):
        before = process.io_counters().read_chars
        try:
            return verify(*args, **kwargs)
        finally:
            result["verified"] += process.io_counters().read_chars - before

    Checkpoint.verify = counting
    for name, argv in commands.items():
        result = results[name] = {"verified": 0}
        result["code"] = exit_code(lambda argv=argv: dispatch(argv))
    Path(f"results_{os.environ['RANK']}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
