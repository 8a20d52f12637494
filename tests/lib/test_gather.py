"""Runs the Check program for gnv_gather() on every path."""

import pytest
from test_paths import PEER, check, check_on_volume


def test_local(scratch):
    check("gather", scratch, "local")


def test_proxy(volume):
    check_on_volume("gather", volume, "proxy")


@pytest.mark.parametrize("path", ["direct", "relay"])
def test_on_an_ssd(path, make_ssd, make_volume):
    volume = make_volume(devices=[make_ssd(reorder=1).address]).format(size=None).mount()
    check_on_volume("gather", volume, path, GPUNVME_PATH=path, **PEER)
