"""Runs the suites about scripts that were written for a parameter server, or for one process."""

from support.suites import Suite
from support.versions import MXNET2, NUMPY2, using

EVERYTHING = ["test_store_names.py", "test_loops.py", "test_metrics.py", "test_gradients.py"]

test_two_ranks = Suite(EVERYTHING, 2, env=using(NUMPY2))
test_three_ranks = Suite(EVERYTHING, 3)
test_three_ranks_in_numpy_mode = Suite(["test_gradients.py"], 3, env={"TEST_NUMPY_MODE": 1})
test_two_ranks_on_mxnet_2 = Suite(EVERYTHING[2:], 2, without="sync_batch_norm", env=using(MXNET2))
