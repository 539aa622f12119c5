"""The pack kernel and SyncBatchNorm's on a GPU, against NumPy, and whole paths under compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kvstore_hvd.backends.nccl.loading import load_cuda
from support.gpu_batch_norm import SHAPES, TOLERANCES, check_both_passes
from support.gpu_jobs import SHARING_A_GPU
from support.gpu_reference import PAIR_NAMES, PAIRS, check_random_pieces
from support.jobs import TESTS

SCRIPTS = Path(__file__).parent / "scripts"
ONE_RANK = {**SHARING_A_GPU, "KVSTORE_HVD_FORCE_EXCHANGE": "1"}


@pytest.mark.parametrize("pair", PAIRS, ids=PAIR_NAMES)
def test_random_sizes_and_alignments(pair):
    for seed in range(2):
        check_random_pieces(load_cuda(), pair, seed)
        check_random_pieces(load_cuda(), pair, seed + 2, scale=0.3, divisor=4)
        check_random_pieces(load_cuda(), pair, seed + 4, divisor=3)
        check_random_pieces(load_cuda(), pair, seed + 6, scale=1 + seed / 2, batched=False, pieces=10)


def run_sanitized(tool, *arguments, **variables):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on PATH")
    # NCCL tries calls that may fail.
    options = [
        "--tool",
        tool,
        "--error-exitcode",
        "9",
        "--report-api-errors",
        "no" if variables else "explicit",
    ]
    env = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    command = ["compute-sanitizer", *options, sys.executable, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert re.search("ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards", done.stdout), done.stdout[-4000:]
    return done.stdout


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_clean_under_compute_sanitizer(tool):
    assert f"checked {len(PAIRS)} pairs" in run_sanitized(tool, SCRIPTS / "every_kernel.py")


def test_whole_collectives_are_clean_under_memcheck():
    assert "all checks passed" in run_sanitized("memcheck", SCRIPTS / "on_cupy.py", **ONE_RANK)


def run_suite_sanitized(tool, file, chosen, **variables):
    pytest.importorskip("mxnet")
    tests = ["-m", "pytest", "-p", "no:cacheprovider", TESTS / "ranks" / file, "-k", chosen]
    assert " passed" in run_sanitized(tool, *tests, **variables, **ONE_RANK)


def test_a_trainers_steps_are_clean_under_memcheck():
    run_suite_sanitized("memcheck", "test_gpu_trainer.py", "", TEST_ON_GPU="1")


def test_every_optimizer_is_clean_under_memcheck():
    run_suite_sanitized("memcheck", "test_fused.py", "are_mxnets and not plain", TEST_ON_GPU="1")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compression_is_clean_under_compute_sanitizer(tool):
    chosen = "not join" if tool == "memcheck" else "several_types"  # racecheck is slow
    run_suite_sanitized(tool, "test_compression_on_gpus.py", chosen, TEST_ON_CUPY="1")


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_batch_norm(dtype):
    for shape in SHAPES:
        check_both_passes(load_cuda(), shape, dtype)
