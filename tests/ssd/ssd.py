"""Sets up emulated SSDs for the copies of mkfs, mount and fsck in $GPUNVME_BUILD/tests/ssd.

A suite gets the fixture with `from ssd.ssd import make_ssd` in its conftest.py. Then:

    ssd = make_ssd(nqueues=2, lba_shift=12)
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    ssd.faulty_queues = CLIENTS
    ssd.drop_completions = ALWAYS

Every field of control.def is an attribute, which the running SSD shares.
"""

import ctypes
import mmap
import re
from pathlib import Path

import pytest
import volume

ADMIN, OWN, CLIENTS = 1, 2, 4  # for faulty_queues
ALWAYS = 2**64 - 1  # for drop_completions and refusals
# For refusal_status: two codes, and the hints that may be added to any.
INTERRUPTED, NOT_READY = 0x21, 0x82
CRD1, CRD2, CRD3, DNR = 0x800, 0x1000, 0x1800, 0x4000
MAX_QUEUES = 1024

DEFAULTS = {
    name: int(value, 0)
    for name, value in re.findall(
        r"^FIELD\((\w+), (\w+)\)", Path(__file__).with_name("control.def").read_text(), re.M
    )
}


class Control(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in DEFAULTS),
        ("commands", ctypes.c_uint64 * (MAX_QUEUES + 1)),  # fetched, by queue ID
    )


class Ssd:
    """The two files that stand for one SSD, in the folder that $GPUNVME_TEST_SSDS names."""

    def __init__(self, folder, address, size=256 << 20, **fields):
        image = folder / f"{address}.img"
        with image.open("wb") as file:
            file.truncate(size)
        with (folder / f"{address}.ctl").open("w+b") as file:
            file.truncate(ctypes.sizeof(Control))
            control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
        vars(self).update(address=address, image=image, _control=control)
        for name, value in (DEFAULTS | fields).items():
            setattr(self, name, value)

    def __getattr__(self, name):
        return getattr(self._control, name)

    def __setattr__(self, name, value):
        assert name in DEFAULTS, f"control.def has no field {name}"
        setattr(self._control, name, value)


@pytest.fixture
def make_ssd(scratch, monkeypatch, request):
    """Makes an Ssd, and has every Volume use the programs that can open it.

    Afterwards no SSD may have met a DMA fault or an invalid command.
    """
    monkeypatch.setenv("GPUNVME_TEST_SSDS", str(scratch))
    for name in ("MKFS", "MOUNT", "FSCK"):
        monkeypatch.setattr(volume, name, volume.program(f"tests/ssd/{name.lower()}.gpunvme"))
    ssds = []

    def make(**fields):
        ssds.append(Ssd(scratch, f"0000:{len(ssds) + 1:02x}:00.0", **fields))
        return ssds[-1]

    def check():
        for ssd in ssds:
            assert (ssd.dma_faults, ssd.invalid_commands) == (0, 0), ssd.address

    request.addfinalizer(check)
    request.getfixturevalue("make_volume")  # set up after this fixture, so unmounted before it
    return make
