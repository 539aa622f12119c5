"""Which compression the summary suggests."""

import math

import pytest

from kvstore_hvd.runtime.summary import report

MIB = 2**20


@pytest.mark.parametrize(
    ("step_bytes", "steps_per_second", "waiting", "link", "compression", "expected"),
    [
        (45 * MIB, 1.5, 0.8, 0.9, "none", "powersgd"),
        (45 * MIB, 1.5, 0.2, 0.9, "none", "fp16"),  # half the bytes would be hidden behind the passes
        (45 * MIB, 3, 0.2, 0.9, "fp16", "powersgd"),
        (45 * MIB, 20, 0.8, 0.9, "none", "fp16"),  # the link is as fast as PowerSGD's arithmetic
        (45 * MIB, 20, 0.8, 0.9, "2bit", None),
        (45 * MIB, 1.5, 0.8, 0.9, "powersgd", None),
        (45 * MIB, 1.5, 0.2, 0.9, "16-bit model", "powersgd"),
        (45 * MIB, 20, 0.8, 0.9, "16-bit model", None),
        (45 * MIB, 1.5, 0.05, 0.9, "none", None),
        (45 * MIB, 0.1, 0.8, 0.1, "none", None),  # it waits for a late rank
        (4096, 900, 0.8, 0.9, "none", None),
        (45 * MIB, 1.5, 0.8, math.nan, "none", None),  # on one host
    ],
)
def test_advice(step_bytes, steps_per_second, waiting, link, compression, expected):
    can_halve, compression = (False, "none") if compression == "16-bit model" else (True, compression)
    stats = {"ranks": 4, "route": "", "steps": 100, "slowest_rank": None, "updates": {}}
    stats |= {"bytes": 100 * step_bytes, "steps_per_second": steps_per_second, "compression": compression}
    lines = report({**stats, "waiting_share": waiting, "link_share": link}, can_halve).splitlines()
    advice = [line for line in lines if "compression_params" in line]
    assert len(advice) == bool(expected)
    assert all(f"'{expected}'" in line and f"Compression.{expected}" in line for line in advice)
    assert any("link between hosts" in line for line in lines) != math.isnan(link)
