"""The training step, for any framework.

A replica is one rank's copy of a model with its optimizer. Replicas stay bit-identical if they start so,
get the same sums, and update by the same rule. One module sees to each of these:

    first_weights   every rank starts from the lowest rank's weights
    exchange        gradients become their sums over devices and ranks
    agreement       the optimizer's inputs are made equal before it runs
    drift           checksums show whether all that has held

`replica` joins them into a step. A front end supplies a table of `parameters`, an `update` and the
operations of `arrays`.
"""
