"""Launches every form of the pack kernel and of SyncBatchNorm's, for a sanitizer to watch."""

from kvstore_hvd.backends.nccl.loading import load_cuda
from support.gpu_batch_norm import SHAPES, TOLERANCES, check_both_passes
from support.gpu_reference import PAIRS, check_random_pieces

for seed, pair in enumerate(PAIRS):
    check_random_pieces(load_cuda(), pair, seed)
    check_random_pieces(load_cuda(), pair, seed + 1, scale=0.3, divisor=3)
    check_random_pieces(load_cuda(), pair, seed, scale=0.3, batched=False, pieces=5)
for shape in SHAPES:
    for dtype in TOLERANCES:
        check_both_passes(load_cuda(), shape, dtype)
print(f"checked {len(PAIRS)} pairs")
