"""The pack kernel and SyncBatchNorm's on a GPU, against NumPy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvstore_hvd.backends.nccl.loading import load_cuda
from support.gpu_batch_norm import SHAPES, TOLERANCES, check_both_passes
from support.gpu_reference import PAIR_NAMES, PAIRS, check_random_pieces
from support.jobs import TESTS


@pytest.mark.parametrize("pair", PAIRS, ids=PAIR_NAMES)
def test_random_sizes_and_alignments(pair):
    for seed in range(2):
        check_random_pieces(load_cuda(), pair, seed)
        check_random_pieces(load_cuda(), pair, seed + 2, scale=0.3, divisor=4)
        check_random_pieces(load_cuda(), pair, seed + 4, divisor=3)
        check_random_pieces(load_cuda(), pair, seed + 6, scale=1 + seed / 2, batched=False, pieces=10)


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_clean_under_compute_sanitizer(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    script = Path(__file__).parent / "scripts" / "every_kernel.py"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, script]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert f"checked {len(PAIRS)} pairs" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_batch_norm(dtype):
    for shape in SHAPES:
        check_both_passes(load_cuda(), shape, dtype)
