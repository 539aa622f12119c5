"""2bit compression in NumPy, for all ranks in one process."""

import collections

import numpy as np


class TwoBitReference:
    def __init__(self, threshold):
        self.threshold, self.residuals = threshold, collections.defaultdict(int)

    def sum(self, key, gradients):
        """`gradients` is a list by rank, or a dict for the ranks that have not joined."""
        codes = 0
        for rank, gradient in gradients.items() if isinstance(gradients, dict) else enumerate(gradients):
            total, bound = gradient + self.residuals[key, rank], gradient.dtype.type(self.threshold)
            own = (np.sign(total) * (abs(total) >= bound)).astype(int)
            self.residuals[key, rank], codes = total - own.astype(total.dtype) * bound, codes + own
        return (codes * float(bound)).astype(total.dtype)
