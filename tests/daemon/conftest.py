import contextlib

import pytest

from orchestrator.daemon.state.job_registry import JobRegistry
from orchestrator.daemon.storage.job_index import JobIndex
from orchestrator.daemon.storage.job_store import JobStore, JobStoreCatalog, StoreAddress
from orchestrator.host.local import LocalHost
from tests.support.daemon_harness import DaemonHarness
from tests.support.daemon_records import create_record


@pytest.fixture
async def harness(lab, tmp_path):
    async with DaemonHarness(lab, tmp_path).open() as harness:
        yield harness


@pytest.fixture
async def isolated_harness(make_lab, tmp_path):
    """A harness on a private lab, which the test may break."""
    async with DaemonHarness(make_lab(2, extra_conf="MessageTimeout=5"), tmp_path).open() as harness:
        yield harness


@pytest.fixture
def registry(tmp_path):
    with contextlib.closing(JobIndex.open(tmp_path)) as index:
        yield JobRegistry(index, JobStoreCatalog(tmp_path, index))


@pytest.fixture
def create_job(registry, tmp_path):
    """Creates jobs in `registry`, without a daemon or Slurm."""
    store = JobStore(StoreAddress(None, str(tmp_path)), LocalHost(), tmp_path, registry.index)
    return lambda **fields: registry.load_job(create_record(**fields), store)
