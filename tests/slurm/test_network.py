"""Two hosts, as network namespaces joined by a cable. Like the cluster, they need root."""

import os
import subprocess

import pytest

from baton.engine.layout import RankLayout
from tests.support import RUN_PY, assert_same_run, run_process, started

pytestmark = pytest.mark.slurm

ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}
ENTER = 'hostname "$1" && mount --bind "$1.hosts" /etc/hosts && shift && exec "$@"'


@pytest.fixture
def hosts(workdir):
    """The command that enters each. As on Debian, a host knows its own name as loopback."""
    spaces = {name: f"baton-{name}-{os.getpid()}" for name in ADDRESSES}

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    for space in spaces.values():
        ip(f"netns add {space}")
    ip("link add cable netns {first} type veth peer name cable netns {second}".format(**spaces))
    for name, space in spaces.items():
        ip(f"-n {space} address add {ADDRESSES[name]}/24 dev cable")
        ip(f"-n {space} link set cable up")
        ip(f"-n {space} link set lo up")
        known = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
        (workdir / f"{name}.hosts").write_text("".join(f"{a} {n}\n" for n, a in known.items()))
    yield [
        ["ip", "netns", "exec", space, "unshare", "--uts", "--mount", "sh", "-c", ENTER, "-", name]
        for name, space in spaces.items()
    ]
    for space in spaces.values():
        ip(f"netns delete {space}")


def test_ranks_meet_although_each_hosts_name_is_loopback(hosts, base, reference):
    def place(rank):
        return RankLayout(2, 1, rank).environment() | {
            "MASTER_ADDR": "first",
            "MASTER_PORT": "29500",
        }

    command = [*RUN_PY, *base, "run_dir=run"]
    with started(*hosts[1], *command, **place(1)) as second:
        first = run_process(*hosts[0], *command, **place(0))
        assert (first.returncode, second.wait(60)) == (0, 0), first.stderr
    assert_same_run("run", reference("trainer.devices=2"))
