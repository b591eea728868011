"""Real ext4 disks on loop devices, which a test can freeze or break. They need root."""

import contextlib
import fcntl
import os
import struct
import tempfile

from harness.commands import run

FIFREEZE, FITHAW = 0xC0045877, 0xC0045878
EXT4_IOC_SHUTDOWN, WITHOUT_FLUSH = 0x8004587D, 2


@contextlib.contextmanager
def disk(point, megabytes=256):
    point.mkdir()
    with tempfile.NamedTemporaryFile(dir=point.parent) as image:
        image.truncate(megabytes << 20)
        run("/sbin/mkfs.ext4", "-q", "-F", image.name)
        run("mount", "-o", "loop", image.name, point)
    try:
        yield point
    finally:
        run("umount", "--lazy", point)


def control(point, request, argument=0):
    descriptor = os.open(point, os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, request, struct.pack("I", argument))
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def frozen(point):
    """Every write to it waits."""
    control(point, FIFREEZE)
    try:
        yield
    finally:
        control(point, FITHAW)


def break_disk(point):
    """Nearly every call on it fails from now on."""
    control(point, EXT4_IOC_SHUTDOWN, WITHOUT_FLUSH)
