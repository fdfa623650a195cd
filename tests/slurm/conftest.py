"""If the cluster cannot start, these tests fail: none skips."""

import pytest

from tests.slurm.cluster import new_cluster


@pytest.fixture(scope="session")
def sandbox():
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture
def own_cluster(workdir):
    """For a test that leaves it broken."""
    with new_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def gpu_sandbox():
    site = """DefMemPerCPU=100
EnforcePartLimits=ALL
PartitionName=capped Nodes=ALL DefMemPerGPU=8000 MaxMemPerNode=12000 MaxCPUsPerNode=3
PartitionName=roomy Nodes=ALL DefMemPerCPU=4000
PartitionName=thin Nodes=ALL MaxMemPerCPU=1000"""
    with new_cluster(SLURM_SANDBOX_GPUS="2", SLURM_SANDBOX_EXTRA=site) as cluster:
        yield cluster


@pytest.fixture
def cluster(sandbox, workdir):
    yield sandbox
    sandbox.clear()


@pytest.fixture
def gpu_cluster(gpu_sandbox, workdir):
    yield gpu_sandbox
    gpu_sandbox.clear()
