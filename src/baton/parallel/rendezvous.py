"""How the ranks first meet: a store on the first node, then gloo, and NCCL if all have GPUs."""

import ipaddress
import itertools
import json
import os
import socket
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import psutil

from baton.cluster.slurm import ports
from baton.config.schema import TrainerConfig
from baton.engine.failures import one_line
from baton.engine.layout import RankLayout
from baton.engine.ranks import Ranks
from baton.errors import RanksNotMet
from baton.parallel.gpus import why_no_gpu

# The explanations of a failed meeting, and of a failure of NCCL, begin with these words.
NOT_MET = "The ranks could not meet"
NCCL_FAILED = "NCCL failed"

# torchrun's store outlives the members of a sweep, so each meeting needs keys of its own.
_meeting_numbers = itertools.count()


def join(layout: RankLayout, trainer: TrainerConfig) -> Ranks:
    """Make torch's default process group. Raises `RanksNotMet` if a rank does not come in time."""
    if layout.world_size == 1:
        return Ranks(layout)
    os.environ.update(layout.environment())
    ports.agree_on_port(layout, 60 * trainer.rendezvous_minutes)
    can_use_gpu = trainer.accelerator != "cpu" and why_no_gpu() is None
    try:
        return _make_groups(layout, trainer, can_use_gpu)
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RanksNotMet(
            f"{NOT_MET} at {address}: {one_line(error)} Check that every rank started, and that "
            "the nodes reach each other by that name. MASTER_ADDR chooses another address, and "
            "GLOO_SOCKET_IFNAME another interface."
        ) from error


def _make_groups(layout: RankLayout, trainer: TrainerConfig, can_use_gpu: bool) -> Ranks:
    import torch.distributed as dist
    from torch.distributed.rendezvous import rendezvous

    meeting_timeout = timedelta(minutes=trainer.rendezvous_minutes)
    store, *_ = next(rendezvous("env://", timeout=meeting_timeout))
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"baton/{restarts}/{next(_meeting_numbers)}", store)  # type: ignore[attr-defined]

    first_node = os.environ["MASTER_ADDR"]
    introduction = {"gpu": can_use_gpu, "address": _own_address_towards(first_node)}
    # No process group exists yet, so the ranks introduce themselves through the store.
    store.set(f"rank {layout.rank}", json.dumps(introduction))
    keys = [f"rank {rank}" for rank in range(layout.world_size)]
    peers = [json.loads(value) for value in store.multi_get(keys)]
    _choose_gloo_interface(first_node, [peer["address"] for peer in peers])
    # NCCL starts only at its first collective. By then the run is open, and can record a failure.
    backend = "nccl" if all(peer["gpu"] for peer in peers) else "gloo"
    dist.init_process_group(
        backend,
        store=store,
        rank=layout.rank,
        world_size=layout.world_size,
        timeout=meeting_timeout,
    )
    ranks = Ranks(layout, timeout=meeting_timeout).for_another_thread()

    # From here on the watchdog finds a hang, so the collectives may wait much longer.
    timeout = trainer.collective_timeout
    store.set_timeout(timeout)
    for group in (dist.group.WORLD, ranks.group):
        assert group
        group.set_timeout(timeout)
    return replace(ranks, timeout=timeout)


def _choose_gloo_interface(first_node: str, addresses: list[str | None]) -> None:
    """Point gloo at the interface that reaches the other nodes, unless the user has chosen one.

    gloo would bind to whatever this node's name resolves to, which is often loopback.
    """
    own = _own_address_towards(first_node)
    routable = [each for each in addresses if each and not ipaddress.ip_address(each).is_loopback]
    if routable and own not in routable:
        # This is the first node, and it reaches itself by loopback. Ask for a route to a peer.
        own = _own_address_towards(routable[0])
    for interface, assigned in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in assigned):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _own_address_towards(host: str) -> str | None:
    """Return this node's address on its route to `host`. Connecting a UDP socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    return None
