"""The usual mistake: every rank uses GPU 0."""

import cupy

import kvstore_hvd as hvd

hvd.init()
hvd.allreduce(cupy.ones(8))
