"""The usual mistake: every rank says mx.gpu()."""

import mxnet as mx

gradient = mx.nd.ones(8, mx.gpu())
mx.kv.create("horovod").pushpull(0, gradient)
gradient.wait_to_read()
