"""Which ranks count as one host."""

import pytest

from kvstore_hvd.runtime.topology import Place, leaders


@pytest.mark.parametrize(
    ("names", "boots", "local_ranks", "devices", "expected"),
    [
        pytest.param("abab", "xyxy", "0011", (1, 1, 1, 1), [0, 1, 0, 1], id="two machines"),
        pytest.param("aaaa", "xxyy", "0101", (1, 1, 1, 1), [0, 0, 2, 2], id="clones with one name"),
        pytest.param("aabb", "xxxx", "0101", (1, 1, 2, 2), [0, 0, 2, 2], id="named containers"),
        pytest.param(
            "aaaa", "xxxx", "0012", (1, 2, 2, 2), [0, 1, 1, 1], id="containers on the host's network"
        ),
        pytest.param("aaaa", "xxxx", "0123", (1, 2, 3, 4), [0, 0, 0, 0], id="a container for each rank"),
        pytest.param("aaaa", "xxxx", "0000", (1, 1, 1, 1), [0, 0, 0, 0], id="an outer launcher's variable"),
        pytest.param("aabb", "xxyy", [None] * 4, (1, 2, 1, 1), [0, 0, 2, 2], id="an unknown launcher"),
    ],
)
def test_leaders(names, boots, local_ranks, devices, expected):
    assert leaders(list(map(Place, zip(names, boots), local_ranks, devices))) == expected
