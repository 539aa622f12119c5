"""The real MXNet runs on NumPy 1 and 2, and nothing else notices how."""

import os
import sys
from pathlib import Path

import pytest

from support.interpreter import run, run_python
from support.miniature_site import MiniatureSite
from support.versions import MXNET2, NUMPY2

TOUR = Path(__file__).resolve().parents[1] / "scripts/mxnet_tour.py"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([], "MXNet 1.9.1"),
        ([NUMPY2], "MXNet 1.9.1 on NumPy 2."),
        ([MXNET2, NUMPY2], "MXNet 2.0.0beta1 on NumPy 2."),
    ],
    ids=["default", "numpy2", "mxnet2-numpy2"],
)
def test_mxnet_runs(paths, expected):
    output = run([sys.executable, TOUR], env={"PYTHONPATH": os.pathsep.join(map(str, paths))})
    assert f"toured {expected}" in output


def test_importing_mxnet_changes_no_other_module_needs_no_distutils_and_starts_no_mpi():
    code = """
        import builtins, sys
        import numpy

        sys.modules["distutils"] = sys.modules["setuptools"] = None
        before = [(module, dict(vars(module))) for module in (numpy, builtins)]
        options = numpy.get_printoptions()

        import mxnet

        for module, names in before:
            changed = [name for name, value in vars(module).items() if names.get(name) is not value]
            # NumPy loads some of its submodules when they are first used.
            assert all(f"numpy.{name}" in sys.modules for name in changed), changed
        assert sys.modules["numpy"] is numpy and numpy.get_printoptions() == options
        mpi = sys.modules.get("mpi4py.MPI")
        assert mpi is None or not mpi.Is_initialized()
        print("horovod" in mxnet.kv.KVStoreBase.kv_registry)
    """
    assert run_python(code, env={"PYTHONPATH": NUMPY2}) == "True"


def test_a_library_that_mxnet_imports_gets_the_real_numpy(tmp_path):
    site = MiniatureSite(tmp_path)
    site.write("mxnet/__init__.py", "import numpy, library\nstores = []")
    site.write("library.py", "import numpy")
    assert (
        site.run("import mxnet, numpy; print(mxnet.library.numpy is numpy, mxnet.numpy.int(2.5))") == "True 2"
    )


def test_mxnet_sees_builtins_that_are_replaced_after_its_import():
    code = """
        import builtins, sys
        from unittest import mock
        import mxnet as mx

        data = mx.sym.var("data")
        with mock.patch("builtins.print") as replaced:
            mx.viz.print_summary(mx.sym.relu(data, name="only_layer"))
        assert "only_layer" in str(replaced.call_args_list)
        # The very dictionary: with a subclass, Python looks up every global name the slow way.
        modules = [module for name, module in sys.modules.items() if name.startswith("mxnet")]
        print({vars(module)["__builtins__"] is vars(builtins) for module in modules})
    """
    assert run_python(code) == "{True}"


MANY_NAMES = "".join(f"name{number} = {number}.5\n" for number in range(300))
# Each leaves NumPy's removed `int` in `found`.
IMPORTS_OF_NUMPY = {
    "plain": "import numpy\nfound = numpy.int",
    "renamed": "import numpy as np\nfound = np.int",
    "from": "from numpy import int as found",
    "in a function": "def get():\n    import numpy as np\n    return np.int\nfound = get()",
    "in a method": "class A:\n    def f():\n        import numpy\n        return numpy.int\nfound = A.f()",
    "beside a relative one": "import numpy as np\nfrom .numpy import own\nfound = own and np.int",
    "after many names": f"{MANY_NAMES}import numpy as np\nfound = np.int",
    "before many names": f"import numpy as np\n{MANY_NAMES}found = np.int",
}


@pytest.mark.parametrize("form", IMPORTS_OF_NUMPY)
def test_every_form_of_import_gives_mxnet_the_old_names(tmp_path, form):
    site = MiniatureSite(tmp_path)
    site.write("mxnet/numpy.py", "own = True")
    site.write("mxnet/user.py", IMPORTS_OF_NUMPY[form])
    assert site.run("from mxnet.user import found; print(found is int)") == "True"


def test_an_import_that_cannot_be_redirected_gives_the_old_names_once_its_module_has_run(tmp_path):
    site = MiniatureSite(tmp_path)
    site.write("mxnet/user.py", f"import numpy\n{MANY_NAMES}def get(): return numpy.int")
    assert site.run("from mxnet.user import get; print(get() is int)") == "True"


def test_an_mxnet_imported_before_the_hook_gets_the_old_names_too(tmp_path):
    site = MiniatureSite(tmp_path)
    site.write("mxnet/__init__.py", "import numpy as np\nstores = []")
    assert site.run("import mxnet, kvstore_hvd; print(mxnet.np.int(2.5))", KVSTORE_HVD_AUTOLOAD="0") == "2"


def test_a_removed_financial_function_names_its_new_home():
    from kvstore_hvd.hook.old_numpy import VIEW

    with pytest.raises(RuntimeError, match=r"numpy_financial\.npv"):
        VIEW.npv(0.1, [1, 2])
