"""Lets MXNet 1.9.1 and 2.0.0b1 run on the NumPy and Python releases that came after them.

Each repair lives in MXNet's own modules, in memory.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader
from types import ModuleType
from typing import Any

import numpy

from kvstore_hvd.hook.import_statements import redirect
from kvstore_hvd.hook.old_numpy import VIEW
from kvstore_hvd.hook.releases import release

_SCALAR = re.compile(r"\bnp\.(?:(?:u?int|float)\d+\(([-+.\w]+)\)|(True|False)_)")


def _distutils_version() -> ModuleType:
    """MXNet uses distutils, which left Python in 3.12, only to compare NumPy's version."""
    module = ModuleType("distutils.version")
    vars(module).update(LooseVersion=release, StrictVersion=release)
    return module


_STAND_INS = {"numpy": "_kvstore_hvd_numpy", "distutils.version": "_kvstore_hvd_distutils_version"}
sys.modules[_STAND_INS["numpy"]] = VIEW
sys.modules[_STAND_INS["distutils.version"]] = _distutils_version()


def _unwrap_scalars_in_parameters(base: ModuleType) -> None:
    """MXNet passes operator parameters as text, and NumPy 2 prints a shape as "(np.int64(2), 3)"."""
    c_str, c_str_array = base.c_str, base.c_str_array

    def unwrap(text: str) -> str:
        return _SCALAR.sub(r"\1\2", text) if "np." in text else text

    @functools.wraps(c_str)
    def one(string: str) -> Any:
        return c_str(unwrap(string))

    @functools.wraps(c_str_array)
    def several(strings: Iterable[str]) -> Any:
        return c_str_array([unwrap(string) for string in strings])

    vars(base).update(c_str=one, c_str_array=several)


def _keep_metric_totals_in_float64(metric: ModuleType) -> None:
    """In NumPy 2, `0.0 + float16` stays float16, so an epoch's total would stall or overflow."""

    def __setattr__(self: object, name: str, value: object) -> None:
        if name.endswith(("sum_metric", "num_inst")) and isinstance(value, numpy.floating):
            value = numpy.float64(value)
        super(metric.EvalMetric, self).__setattr__(name, value)

    metric.EvalMetric.__setattr__ = __setattr__


def _call_tobytes(recordio: ModuleType) -> None:
    """NumPy 2.3 removed the method `tostring`, and no view of the module can bring back a method."""
    for function in (recordio.pack, recordio.pack_img):
        names = tuple("tobytes" if name == "tostring" else name for name in function.__code__.co_names)
        function.__code__ = function.__code__.replace(co_names=names)


_NUMPY_2_REPAIRS = {
    "mxnet.base": _unwrap_scalars_in_parameters,
    "mxnet.metric": _keep_metric_totals_in_float64,
    "mxnet.recordio": _call_tobytes,
}


def run_repaired(module: ModuleType, loader: Loader) -> None:
    """Run one of MXNet's modules, and mend what it defined before others take references to it."""
    code = loader.get_code(module.__name__) if hasattr(loader, "get_code") else None
    if code is None:
        loader.exec_module(module)
    else:
        exec(redirect(code, _STAND_INS), vars(module))
    catch_up([module])
    if module.__name__ in _NUMPY_2_REPAIRS and release(numpy.__version__) >= (2,):
        _NUMPY_2_REPAIRS[module.__name__](module)


def catch_up(modules: Sequence[ModuleType]) -> None:
    """Give the view to modules that got the real NumPy, as those do that ran before the hook."""
    for module in modules:
        vars(module).update({name: VIEW for name, value in vars(module).items() if value is numpy})
