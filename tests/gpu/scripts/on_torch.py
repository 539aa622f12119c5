"""Every collective on PyTorch's tensors."""

import numpy as np
import torch
from harness import RANK, RANKS, SIZE, hvd, run_checks, sample, stacked, total


def own(*spec, **options):
    return torch.from_numpy(sample(RANK, *spec, **options)).cuda()


def assert_equal(result, expected, dtype=torch.float32):
    assert isinstance(result, torch.Tensor) and result.is_cuda and result.dtype == dtype
    np.testing.assert_array_equal(result.float().cpu().numpy(), expected)


def check_allreduce():
    assert_equal(hvd.allreduce(own((9, 4))), total((9, 4)) / SIZE)
    tensors = [own(501).bfloat16(), own(7).half()]
    hvd.grouped_allreduce_(tensors, op=hvd.Sum, prescale_factor=2.0)
    assert_equal(tensors[0], 2 * total(501), torch.bfloat16)
    assert_equal(tensors[1], 2 * total(7), torch.float16)
    assert_equal(hvd.allreduce(own(64).bfloat16(), op=hvd.Min), stacked(64).min(0), torch.bfloat16)


def check_compression():
    wire, context = hvd.Compression.fp16.compress(own(9))
    assert_equal(wire, sample(RANK, 9), torch.float16)
    assert_equal(hvd.Compression.fp16.decompress(hvd.allreduce(wire, op=hvd.Sum), context), total(9))


def check_the_other_collectives():
    assert_equal(hvd.broadcast(own(31), 1), sample(1, 31))
    assert_equal(hvd.allgather(own((RANK + 1, 2))), np.concatenate([sample(r, (r + 1, 2)) for r in RANKS]))
    assert_equal(hvd.alltoall(own((SIZE, 5))), stacked((SIZE, 5))[:, RANK])
    assert_equal(hvd.reducescatter(own((5, 2)), op=hvd.Sum), np.array_split(total((5, 2)), SIZE)[RANK])


def check_the_callers_stream_is_waited_for():
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        late, tensor = own(1000), torch.zeros(1000, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2 * 10**8)
            tensor += late
            assert_equal(hvd.synchronize(hvd.allreduce_async(tensor, op=hvd.Sum)), total(1000))


run_checks(globals())
