import functools
import importlib.util

import pytest

from kvstore_hvd.backends import nccl
from support.interpreter import run_python


@functools.cache
def mxnet_has_cuda():
    code = """
        import importlib.util
        if importlib.util.find_spec("mxnet"):
            import mxnet
            print(mxnet.runtime.Features().is_enabled("CUDA"))
    """
    return run_python(code) == "True"


def pytest_runtest_setup(item):
    if not nccl.cuda_available():
        pytest.skip("needs a GPU and CuPy")
    if item.path.name == "test_updates.py" and not importlib.util.find_spec("mxnet"):
        pytest.skip("needs MXNet")
    if item.path.name == "test_training.py" and not mxnet_has_cuda():
        pytest.skip("needs a CUDA build of MXNet")
