"""What the package assumes about MXNet, and changes in it."""

import re
from pathlib import Path

import pytest

from support.interpreter import run_python
from support.versions import MXNET2, using

ROOT = Path(__file__).parents[2]

SUM_ON_A_NEW_VERSION = """
    import mxnet as mx
    from kvstore_hvd.runtime import self_test

    mx.__version__ = "1.9.9"
    {sabotage}
    store, value = mx.kv.create("horovod"), mx.nd.ones(2)
    for _ in range(2):
        try:
            store.pushpull(0, value)
            print(value.asnumpy().sum())
        except mx.MXNetError as error:
            print(error)
"""


@pytest.mark.parametrize(
    ("sabotage", "expected"),
    [
        ("", "2.0"),
        ("self_test.describe = lambda array: (0, 0, id(array))", "1.9.9: its arrays do not start with"),
        ("self_test._native.convert = lambda *_: None", "1.9.9: an operation .* Install MXNet 1.9.1"),
    ],
)
def test_a_new_version_is_tried_before_any_exchange(sabotage, expected):
    lines = run_python(SUM_ON_A_NEW_VERSION.format(sabotage=sabotage)).splitlines()
    assert len(lines) == 2 and all(re.search(expected, line) for line in lines)


def test_under_an_engine_that_runs_ahead_of_the_gpu_a_ready_op_still_goes_to_a_worker():
    code = """
        import os, mxnet as mx
        store, value = mx.kv.create("horovod"), mx.nd.ones(2)
        value.wait_to_read()
        before = set(os.listdir("/proc/self/task"))
        store.pushpull(0, value)
        value.wait_to_read()
        print(len(set(os.listdir("/proc/self/task")) - before))  # a worker starts with its first op
    """
    assert run_python(code, env={**using(MXNET2), "MXNET_ENGINE_TYPE": "ThreadedEnginePerDeviceAsync"}) == "1"


def test_the_manual_lists_every_patch():
    patched = run_python("import mxnet; from kvstore_hvd.mx import compat; print(*compat.PATCHES)").split()
    rows = [
        line for line in (ROOT / "docs/architecture.md").read_text().splitlines() if line.startswith("| `")
    ]
    for target in patched:
        owner, _, name = target.rpartition(".")
        assert any(row.startswith(f"| `{owner}`") and f"`{name}`" in row for row in rows), target
