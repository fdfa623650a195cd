"""How a run's ranks are divided among the kinds of parallelism. Imports no torch until it must."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from baton.config.schema import TrainerConfig

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the device mesh, whose product is the number of ranks.

    Code that divides a batch or averages over it asks for `data_parallel_size`. Only code that
    means every process asks for `world_size`.
    """

    replicate: int = 1  # copies of the model
    shard: int = 1  # ranks among which FSDP splits each copy

    @classmethod
    def of(cls, trainer: TrainerConfig, world_size: int, ranks_per_node: int) -> "ParallelDims":
        shard = {"ddp": 1, "hsdp": ranks_per_node}.get(trainer.strategy, world_size)
        return cls(world_size // shard, shard)

    @property
    def world_size(self) -> int:
        return self.replicate * self.shard

    @property
    def data_parallel_size(self) -> int:
        """Among how many ranks a global batch is divided."""
        return self.replicate * self.shard

    def data_parallel_rank(self, rank: int) -> int:
        """Which share of a global batch the process of that rank takes."""
        return rank % self.data_parallel_size

    @property
    def is_sharded(self) -> bool:
        return self.shard > 1

    @property
    def is_ddp(self) -> bool:
        """Whether several ranks each hold the whole model, so that FSDP is not involved."""
        return self.replicate > 1 and not self.is_sharded

    def build_mesh(self, device_type: str, timeout: timedelta) -> "DeviceMesh":
        """Return a mesh whose last dimension shards the model, and whose first may replicate it."""
        from torch.distributed.device_mesh import init_device_mesh

        sizes = {"shard": self.shard}
        if self.replicate > 1:
            sizes = {"replicate": self.replicate} | sizes
        mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        # A mesh's groups inherit no timeout, and NCCL's ten minutes may end inside a compilation.
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)
        return mesh
