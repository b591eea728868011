"""File calls for agents to run: shorthands, and those that Python has no name for."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import struct

CHUNK = 1 << 20
PAGE = 4096

AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
RENAME_NOREPLACE = 1
FALLOC_FL_KEEP_SIZE = 1
FALLOC_FL_PUNCH_HOLE = 2


def noise(length, seed=0):
    return random.Random(seed).randbytes(length)


def read(path):
    with open(path, "rb") as file:
        return file.read()


def write(path, data=b""):
    with open(path, "wb") as file:
        file.write(data)


def names(path="."):
    return sorted(os.listdir(path))


def error_of(function, *arguments, **keywords):
    """The name of the errno that a call fails with, or None."""
    try:
        function(*arguments, **keywords)
    except OSError as error:
        return {errno.EAGAIN: "EAGAIN"}.get(error.errno) or errno.errorcode[error.errno]
    return None


def libc(name, *arguments, returns=ctypes.c_int):
    """Calls a function of the C library. Integers are passed as `long`."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = returns
    result = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def rename_with(flags, old, new):
    libc("renameat2", AT_FDCWD, old.encode(), AT_FDCWD, new.encode(), flags)


def range_lock(descriptor, command, kind, start=0, length=0):
    """An `fcntl` lock call. Returns the kind, start and length that it answers with."""
    layout = "hhqqi4x"
    answer = fcntl.fcntl(descriptor, command, struct.pack(layout, kind, 0, start, length, 0))
    kind, _, start, length, _ = struct.unpack(layout, answer)
    return kind, start, length


def map_file(path, access=mmap.ACCESS_WRITE):
    """Maps a whole file. The mapping keeps a descriptor of its own."""
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=access)


def store(view, offset, data):
    view[offset : offset + len(data)] = data
