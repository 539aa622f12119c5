"""Runs a rank's Python program as Python would, and passes a `raise SystemExit` on to sys.exit.

Only there does the job learn the status; see process/system_exit.py. This file runs as a script, and its
arguments are Python's own from the program on. The Python may be one that lacks the package.
"""

import builtins
import os
import sys


def _search_first(folder: str) -> None:
    # With -I or -P, Python has put in no folder.
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = folder


if __name__ == "__main__":
    main = type(sys)("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    del sys.argv[0]
    try:
        if sys.argv[0] == "-m":
            _search_first(os.getcwd())
            import runpy

            runpy._run_module_as_main(sys.argv.pop(1))  # type: ignore[attr-defined]  # noqa: SLF001
        elif sys.argv[0] == "-c":
            _search_first("")
            exec(compile(sys.argv.pop(1), "<string>", "exec"), vars(main))
        else:
            path = os.path.join(os.getcwd(), sys.argv[0])  # abspath would resolve "link/.." wrongly
            _search_first(os.path.dirname(os.path.realpath(path)))
            loader = type(globals()["__loader__"])("__main__", path)
            vars(main).update(__file__=path, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(path), path, "exec"), vars(main))
    except SystemExit as request:
        sys.exit(request.code)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # not this file's line
        del main
        raise
    # Or the collector would free the program's globals, in an order that loses what its open files hold.
    del main
