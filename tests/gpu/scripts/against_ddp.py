"""`EagerReplica` on PyTorch's tensors, bit for bit against DistributedDataParallel on Gloo."""

import copy
import sys

import torch
from harness import RANK, SIZE, hvd, run_checks
from torch import nn

from support.torch_replica import TorchReplica

torch.backends.cudnn.deterministic = True
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=RANK, world_size=SIZE)
torch.manual_seed(RANK)


def train_both(stream, bucket_bytes):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 300)]
    ours = nn.Sequential(*layers, nn.Tanh(), nn.Linear(300, 4)).cuda()
    plain = copy.deepcopy(ours)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        replica = TorchReplica(ours, bucket_bytes)
        theirs = nn.parallel.DistributedDataParallel(plain, broadcast_buffers=False)
        optimizers = [torch.optim.SGD(net.parameters(), 0.05, momentum=0.9) for net in (ours, theirs)]
        for _ in range(6):
            x = torch.randn(5, 3, 8, 8, device="cuda")
            theirs(x).square().mean().backward()
            loss = ours(x).square().mean()
            torch.cuda._sleep(5 * 10**7 * RANK)  # a stream that did not wait would read its own gradients
            replica.backward(loss)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for own, other in zip(ours.parameters(), plain.parameters()):
            assert torch.equal(own, other)
        means = hvd.allgather_object(plain[1].running_mean.cpu())
        torch.testing.assert_close(ours[1].running_mean.cpu(), sum(means) / SIZE)


def check_on_the_default_stream():
    train_both(torch.cuda.default_stream(), None)


def check_on_a_side_stream_with_several_buckets():
    train_both(torch.cuda.Stream(), 4096)


run_checks(globals())
torch.distributed.destroy_process_group()
