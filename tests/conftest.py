import pytest

from support.mpis import MPIS

pytest_plugins = ["support.suites"]


@pytest.fixture(params=MPIS)
def mpi(request):
    """Runs a test once under each MPI."""
    return request.param
