"""If the cluster cannot start, these tests fail: none skips."""

import pytest

from tests.slurm.cluster import new_cluster
from tests.slurm.forked import task_server

# The longest tests start first, and the shortest fill the gaps at the end. Others come between.
ORDER = {"test_waits.py": -2, "test_gpu_jobs.py": -1, "test_requests.py": 1}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.get(item.path.name, 0) if "slurm" in item.keywords else 0)


@pytest.fixture(scope="session")
def forked_tasks():
    with task_server.serving() as variables:
        yield variables


@pytest.fixture(scope="session")
def sandbox(forked_tasks):
    with new_cluster(forked_tasks) as cluster:
        yield cluster


@pytest.fixture
def own_cluster(forked_tasks, workdir):
    """For a test that leaves it broken."""
    with new_cluster(forked_tasks) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def gpu_sandbox(forked_tasks):
    site = """DefMemPerCPU=100
EnforcePartLimits=ALL
PartitionName=capped Nodes=ALL DefMemPerGPU=8000 MaxMemPerNode=12000 MaxCPUsPerNode=3
PartitionName=roomy Nodes=ALL DefMemPerCPU=4000
PartitionName=thin Nodes=ALL MaxMemPerCPU=1000"""
    with new_cluster(forked_tasks, SLURM_SANDBOX_GPUS="2", SLURM_SANDBOX_EXTRA=site) as cluster:
        yield cluster


@pytest.fixture
def cluster(sandbox, workdir):
    yield sandbox
    sandbox.clear()


@pytest.fixture
def gpu_cluster(gpu_sandbox, workdir):
    yield gpu_sandbox
    gpu_sandbox.clear()
