"""With this folder on PYTHONPATH, MXNet cannot be imported."""

import sys

sys.modules["mxnet"] = None
