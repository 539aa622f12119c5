"""Starts Paddle's own exchange among the ranks of an MPI job on one host."""

import os
import socket

import paddle


def start_gloo(world):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = world.bcast(probe.getsockname()[1])
    world.Barrier()
    endpoints = [f"127.0.0.1:{port + rank}" for rank in range(world.size)]  # only the first is opened
    os.environ.update(
        PADDLE_TRAINER_ID=str(world.rank),
        PADDLE_TRAINERS_NUM=str(world.size),
        PADDLE_MASTER=endpoints[0],
        PADDLE_CURRENT_ENDPOINT=endpoints[world.rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_DISTRI_BACKEND="gloo",
        GLOO_SOCKET_IFNAME="lo",
    )
    # The libuv form of its rendezvous server sometimes aborts rank 0 when another rank exits.
    paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
    paddle.distributed.init_parallel_env()
