"""The limit on MXNet's bulks follows the route, unless the user has chosen."""

import os
from unittest import mock

import pytest

from kvstore_hvd.hook import bulking
from support.interpreter import run_python

LIMIT = "MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN"
TWO_HOSTS = {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "1", "CUDA_VISIBLE_DEVICES": ""}
ONE_HOST = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (TWO_HOSTS, "1"),
        ({"SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "-1"}, "1"),
        (ONE_HOST, None),
        ({**TWO_HOSTS, LIMIT: "7"}, "7"),
        ({**TWO_HOSTS, "MXNET_EXEC_BULK_EXEC_TRAIN": "1"}, None),
        ({**TWO_HOSTS, "CUDA_VISIBLE_DEVICES": "0"}, None),
    ],
)
def test_on_a_host_with_a_gpu(variables, expected):
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch("os.path.exists", return_value=True):
        bulking.choose()
        assert os.environ.get(LIMIT) == expected


def test_it_is_set_before_mxnets_library_loads():
    watching = f"""
        import os, sys
        loads = lambda event, args: event == "ctypes.dlopen" and "libmxnet" in str(args[0])
        sys.addaudithook(lambda *call: loads(*call) and print(os.environ.get("{LIMIT}")))
        import mxnet
    """
    assert set(run_python(watching, env=TWO_HOSTS).split()) == {"1"}
