"""A callback that counts what one step asks of the pretend device, and the run to count."""

import gc
import json
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.utils._pytree import tree_leaves

from baton.models.cost import CHUNK_LOGITS
from baton.runs.tensors import local

LAYOUTS = {
    "one": ["trainer.devices=1", "datamodule.batch_size=4"],
    "fsdp": ["trainer.devices=2", "datamodule.batch_size=8", "trainer.strategy=fsdp"],
    "ddp": ["trainer.devices=2", "datamodule.batch_size=8", "trainer.strategy=ddp"],
}
# Four blocks and two passes a rank, in bf16 and compiled, as a GPU's defaults are. As in a real
# run, a pass has far more tokens than the model has width, which decides what a graph recomputes.
RUN = ["experiment=debug", "model.n_layers=4", "model.mlp_dim=96", "datamodule.seq_len=256"]
RUN += ["datamodule.micro_batch_size=2", "datamodule.val_tokens=256", "trainer.compile=null"]
RUN += ["trainer.max_steps=4", "trainer.sample_tokens=0"]
RUN += ["+callbacks.counts._target_=tests.gpu.step_counts.StepCounts"]
COUNTED_STEP, CHUNK_ROWS = 3, 128

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm"}
COPIES = {"copy_", "cat", "allgather_base"}  # a cast arrives as `copy_`


class StepCounts(Callback):
    """From the start of one step to the start of the next, on rank 0."""

    def setup(self, trainer, module, stage):
        # The loss takes a pass in four chunks, as a real vocabulary makes it take several.
        CHUNK_LOGITS["cuda"] = 2 * CHUNK_ROWS * module.config.model.vocab_size - 1

    def on_train_batch_start(self, trainer, module, *args):
        from pretend_cuda.runtime import listeners

        if trainer.progress.step == COUNTED_STEP:
            self.counts, self.place = Counter(), "outside graphs"
            self.counts["Collectives on gloo"] -= _agreements(trainer)
            self.weights = {_address(local(weight)) for weight in module.parameters()}
            self.copies, self.has_updated = set(), False
            self.head_size = module.model.head_weight.numel()
            listeners.append(self.count)
            gc.callbacks.append(self.count_collection)
        elif trainer.progress.step == COUNTED_STEP + 1:
            listeners.remove(self.count)
            gc.callbacks.remove(self.count_collection)
            self.counts["Collectives on gloo"] += _agreements(trainer)
            self.counts["Graphs compiled"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            if trainer.is_global_zero:
                Path(trainer.default_root_dir, "counts.json").write_text(json.dumps(self.counts))

    def count(self, kind, name, read, written):
        if kind == "wait":
            self.counts["Host waits"] += 1
            self.counts["Host waits before the update"] += not self.has_updated
        elif kind == "graph begins":
            self.counts["Graph launches"] += 1
            self.place = "in graphs"
        elif kind == "graph ends":
            self.place = "outside graphs"
        elif kind == "collective":
            self.counts[f"Collectives on NCCL: {name}"] += 1
        elif not name.startswith("empty"):
            self.counts[f"Operations {self.place}"] += 1
            self.counts["Matrix products"] += name in PRODUCTS
            self.has_updated |= name == "_fused_adamw_"
            if name == "mm" and self.place == "outside graphs":
                sizes = [tensor.numel() for tensor in _tensors(written)]
                self.counts["Temporary products of the head's size"] += sizes == [self.head_size]
        self.follow_weights(name, _tensors(read), _tensors(written))

    def follow_weights(self, name, read, written):
        """A copy of a copy counts too, until its memory is written with something else."""
        is_copy = name in COPIES or name.endswith("_copy")
        if is_copy and {*map(_address, read)} & (self.weights | self.copies):
            self.copies |= {*map(_address, written)}
            self.counts[f"Bytes of weights copied {self.place}"] += sum(t.nbytes for t in written)
        else:
            self.copies -= {*map(_address, written)}

    def count_collection(self, phase, details):
        if phase == "start" and gc.isenabled():
            self.counts["Garbage collections that Python chose"] += 1


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _agreements(trainer):
    group = trainer.attempt.ranks.group
    return 0 if group is None else group._get_sequence_number_for_group()


def counts_of(run):
    return Counter(json.loads(Path(run, "counts.json").read_text()))
