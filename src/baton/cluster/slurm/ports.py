"""Choosing a port for the ranks' store that no other job on the node can take."""

import os
import socket
import threading
import time
from contextlib import suppress

from baton.cluster.slurm import client as slurm
from baton.engine.layout import RankLayout
from baton.errors import RanksNotMet

# The ports derived from a job's id lie below those that the kernel hands out.
_LOWEST_PORT = 15000
_PORT_RANGE = 15000
_CANDIDATES = 4


def reserve() -> socket.socket:
    """Return a socket that holds a free port. While it is open, nobody else is given that port."""
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so the store can bind it too
    return holder


def agree_on_port(layout: RankLayout, seconds: float) -> None:
    """Set MASTER_PORT in each of srun's tasks, unless the user or the site has set it.

    The tasks share only their job's id, and a port derived from that may be in use. So rank 0
    reserves any free port, and announces it on the first free one of a few derived ports. The
    other ranks wait up to `seconds` for the announcement.
    """
    if not slurm.in_step() or "MASTER_PORT" in os.environ:
        return
    port = _announce() if layout.rank == 0 else _ask(os.environ["MASTER_ADDR"], seconds)
    os.environ["MASTER_PORT"] = str(port)


def candidates() -> list[int]:
    """Return the ports on which rank 0 of this step may make its announcement."""
    first = int(os.environ["SLURM_JOB_ID"]) * 13 + int(os.environ["SLURM_STEP_ID"])
    spacing = _PORT_RANGE // _CANDIDATES
    return [_LOWEST_PORT + (first + n * spacing) % _PORT_RANGE for n in range(_CANDIDATES)]


def _greeting() -> bytes:
    """The start of the announcement. It differs for every step, so another job's is ignored."""
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    return f"Baton's step {step} of restart {slurm.restart_count()} meets at port ".encode()


def _announce() -> int:
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    for candidate in candidates():
        try:
            server = socket.create_server(
                ("", candidate), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6
            )
        except OSError:
            continue
        holder = reserve()
        threading.Thread(target=_answer, args=[server, holder, _greeting()], daemon=True).start()
        return int(holder.getsockname()[1])
    raise RanksNotMet(f"The ports {candidates()} are all in use here. Set MASTER_PORT to another.")


def _answer(server: socket.socket, holder: socket.socket, greeting: bytes) -> None:
    while True:
        with suppress(OSError), server.accept()[0] as connection:
            connection.sendall(b"%s%d" % (greeting, holder.getsockname()[1]))


def _ask(host: str, seconds: float) -> int:
    """Wait for rank 0's announcement. Nothing is sent, since a port may be another program's."""
    greeting = _greeting()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for candidate in candidates():
            with suppress(OSError), socket.create_connection((host, candidate), 2) as connection:
                heard = connection.recv(len(greeting) + len("65535"), socket.MSG_WAITALL)
                if heard.startswith(greeting):
                    return int(heard.removeprefix(greeting))
        time.sleep(0.25)
    raise RanksNotMet(
        f"The ranks could not meet: rank 0 did not answer at {host}, on any of the ports "
        f"{candidates()}. Check that it started, and that the nodes reach each other by that "
        "name. MASTER_ADDR and MASTER_PORT choose another address."
    )
