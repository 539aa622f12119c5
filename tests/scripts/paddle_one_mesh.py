"""Runs the script in its arguments, with Paddle's groups of all ranks on the default group's connections.

Paddle's Gloo can take a peer's stale address when it connects a further group, and then fails or hangs.
"""

import runpy
import sys
from pathlib import Path

from paddle.distributed import collective

connect = collective._new_process_group_impl


def reuse_or_connect(backend, store, rank, size, *args, **kwargs):
    world = collective._get_default_group()
    if size == world.nranks:
        return world.process_group
    return connect(backend, store, rank, size, *args, **kwargs)


collective._new_process_group_impl = reuse_or_connect
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
