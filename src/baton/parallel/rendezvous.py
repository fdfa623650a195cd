"""How the ranks first meet: a store on the first node, then gloo, and NCCL where all have GPUs."""

import ipaddress
import itertools
import json
import os
import socket
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil

from baton.cluster.slurm import ports
from baton.config.schema import TrainerConfig
from baton.engine.failures import one_line
from baton.engine.layout import RankLayout
from baton.engine.ranks import Ranks
from baton.errors import RanksNotMet
from baton.parallel import gpus as driver

# How the explanations of a failed meeting and of NCCL's failures begin.
NOT_MET, NCCL_FAILED = "The ranks could not meet", "NCCL failed"

# torchrun's store outlives a sweep's members, so each has keys of its own.
_meetings = itertools.count()


def join(layout: RankLayout, trainer: TrainerConfig) -> Ranks:
    if layout.world_size == 1:
        return Ranks(layout)
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    os.environ.update(layout.environment())
    ports.agree_on_port(layout, 60 * trainer.rendezvous_minutes)
    first_node, timeout = os.environ["MASTER_ADDR"], trainer.collective_timeout
    can_use_gpu = trainer.accelerator != "cpu" and driver.why_no_gpu() is None
    try:
        patience = timedelta(minutes=trainer.rendezvous_minutes)
        store, *_ = next(rendezvous("env://", timeout=patience))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = dist.PrefixStore(f"baton/{restarts}/{next(_meetings)}", store)  # type: ignore[attr-defined]
        peers = _exchange(store, layout, {"gpu": can_use_gpu, "address": _source_for(first_node)})
        _choose_interface(first_node, [peer["address"] for peer in peers])
        dist.init_process_group(
            # NCCL starts at its first collective, by when the run can record a failure.
            "nccl" if all(peer["gpu"] for peer in peers) else "gloo",
            store=store,
            rank=layout.rank,
            world_size=layout.world_size,
            timeout=patience,
        )
        ranks = Ranks(layout, timeout=patience).for_another_thread()
        store.set_timeout(timeout)  # from here on there is a watchdog
        for group in (dist.group.WORLD, ranks.group):
            assert group
            group.set_timeout(timeout)
        return replace(ranks, timeout=timeout)
    except RuntimeError as error:
        raise RanksNotMet(
            f"{NOT_MET} at {first_node}:{os.environ['MASTER_PORT']}: {one_line(error)} Check that "
            "every rank started, and that the nodes reach each other by that name. MASTER_ADDR "
            "chooses another address, and GLOO_SOCKET_IFNAME another interface."
        ) from error


def _exchange(store: Any, layout: RankLayout, own: dict[str, Any]) -> list[dict[str, Any]]:
    store.set(f"rank {layout.rank}", json.dumps(own))
    return [*map(json.loads, store.multi_get([f"rank {n}" for n in range(layout.world_size)]))]


def _choose_interface(first_node: str, addresses: list[str | None]) -> None:
    """gloo would take whatever this node's name resolves to, which is often loopback."""
    own = _source_for(first_node)
    outside = [a for a in addresses if a and not ipaddress.ip_address(a).is_loopback]
    if outside and own not in outside:  # the first node, which knows its own name as loopback
        own = _source_for(outside[0])
    for name, assigned in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in assigned):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _source_for(host: str) -> str | None:
    """This node's address on its route to `host`. Connecting a UDP socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    return None
