"""Real ext4 disks on loop devices, which a test can freeze or break. They need root."""

import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import tempfile
from pathlib import Path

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


@contextlib.contextmanager
def slow_journal(pid):
    """Delays each call of a daemon's journal thread, which exists for a while after its use."""
    names = Path(f"/proc/{pid}/task").glob("*/comm")
    [thread] = [name.parent.name for name in names if name.read_text() == "mayfly-journal\n"]
    words = ["-o", os.devnull, "-e", "inject=%desc:delay_enter=300000", "-p", thread]
    with subprocess.Popen(["strace", *words], stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            yield
        finally:
            tracer.send_signal(signal.SIGINT)


def break_disk(point):
    """Nearly every call on it fails from now on."""
    control(point, EXT4_IOC_SHUTDOWN, WITHOUT_FLUSH)
