"""Stand-ins for CUDA and NCCL in a real job. CUDA is host memory, and NCCL's data travels on MPI."""

from mpi4py import MPI

from kvstore_hvd.backends.nccl import loading
from support.gpu_nccl import RecordingNccl
from support.gpu_on_host import HostCuda


class _OverMpi:
    comm = MPI.COMM_WORLD.Dup()

    def offer(self, key, rank, size, value):
        # The communicators of one tier make their calls together, each under its own key.
        offers = {
            place: offer for theirs, place, offer in self.comm.allgather((key, rank, value)) if theirs == key
        }
        return lambda: [offers[place] for place in range(size)]


CUDA = HostCuda()
NCCL = RecordingNccl(_OverMpi(), CUDA)


def stand_in(monkeypatch):
    monkeypatch.setattr(loading, "load_cuda", lambda: CUDA)
    monkeypatch.setattr(loading, "load_nccl", lambda: NCCL)
