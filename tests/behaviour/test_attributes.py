"""Modes, owners, times, extended attributes and free space."""

import ctypes
import os
import stat
import struct
import time

import pytest

from harness import wait_until
from harness.files import AT_EMPTY_PATH, AT_FDCWD, CHUNK, error_of, libc, noise, read, write


def permissions(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_the_umask_applies_to_new_files_and_directories(a, b):
    a(os.umask, 0o027)
    a(write, "file")
    a(os.mkdir, "folder")
    assert b(permissions, "file") == 0o640
    assert b(permissions, "folder") == 0o750


def test_chmod_is_seen_at_once_by_name_and_by_descriptor(a, b):
    a(write, "file")
    descriptor = b(os.open, "file", os.O_RDONLY)
    for mode in (0o755, 0o400, 0o1644):
        a(os.chmod, "file", mode)
        assert b(permissions, "file") == b(permissions, descriptor) == mode
        assert b(os.access, "file", os.X_OK) == (mode == 0o755)
    b(os.fchmod, descriptor, 0o600)
    assert a(permissions, "file") == 0o600


def test_a_file_created_read_only_can_be_written_through_its_descriptor(a, b):
    descriptor = a(os.open, "file", os.O_CREAT | os.O_WRONLY, 0o444)
    a(os.write, descriptor, b"written")
    a(os.ftruncate, descriptor, 5)
    a(os.close, descriptor)
    assert b(read, "file") == b"writt"


@pytest.mark.needs_root
def test_owners_and_the_setgid_bit_of_a_directory(a, b):
    a(os.mkdir, "project")
    a(os.chown, "project", 1234, 5678)
    a(os.chmod, "project", 0o2775)
    b(os.mkdir, "project/inner")
    b(write, "project/file")
    b(os.symlink, "file", "project/link")
    b(os.lchown, "project/link", 42, -1)
    owners = {
        path: (status.st_uid, status.st_gid)
        for path in ("project", "project/file", "project/link")
        for status in [a(os.lstat, path)]
    }
    assert owners == {
        "project": (1234, 5678),
        "project/file": (0, 5678),
        "project/link": (42, 5678),
    }
    assert a(permissions, "project/inner") == 0o2755


@pytest.mark.parametrize("mtime_ns", [1_700_000_000_123_456_789, -1_234_567_891])
def test_times_keep_their_nanoseconds(a, b, mtime_ns):
    a(write, "file")
    a(os.symlink, "file", "link")
    b(os.utime, "file", ns=(111, mtime_ns))
    b(os.utime, "link", ns=(222, 333), follow_symlinks=False)
    assert a(os.lstat, "link").st_mtime_ns == 333
    status = a(os.stat, "file")
    assert (status.st_atime_ns, status.st_mtime_ns) == (111, mtime_ns)


def test_a_time_set_after_writing_outlasts_the_close(a, b):
    """`cp -p`, `tar` and `rsync` do this."""
    descriptor = a(os.open, "file", os.O_CREAT | os.O_WRONLY)
    a(os.write, descriptor, noise(2 * CHUNK))
    a(os.utime, descriptor, ns=(1, 2))
    a(os.close, descriptor)
    assert b(os.stat, "file").st_mtime_ns == 2


def test_a_write_moves_mtime_and_a_chmod_only_ctime(a, b):
    a(write, "file", b"old")
    a(os.utime, "file", (1, 1))
    descriptor = b(os.open, "file", os.O_WRONLY)
    b(os.write, descriptor, b"new")
    assert b(os.fstat, descriptor).st_mtime == pytest.approx(time.time(), abs=60)
    b(os.close, descriptor)
    written = a(os.stat, "file")
    assert written.st_mtime == pytest.approx(time.time(), abs=60)
    time.sleep(0.012)
    b(os.chmod, "file", 0o600)
    changed = a(os.stat, "file")
    assert changed.st_mtime_ns == written.st_mtime_ns
    assert changed.st_ctime_ns > written.st_ctime_ns


@pytest.mark.parametrize("make", [write, os.mkdir], ids=["file", "folder"])
def test_user_xattrs(a, b, make):
    a(make, "x")
    assert b(error_of, os.getxattr, "x", "user.etag") == "ENODATA"
    assert a(error_of, os.setxattr, "x", "user.etag", b"", os.XATTR_REPLACE) == "ENODATA"
    a(os.setxattr, "x", "user.etag", noise(3000))
    a(os.setxattr, "x", "user.empty", b"")
    assert b(error_of, os.setxattr, "x", "user.etag", b"", os.XATTR_CREATE) == "EEXIST"
    a(os.rename, "x", "y")
    descriptor = b(os.open, "y", os.O_RDONLY)
    assert b(os.getxattr, descriptor, "user.etag") == noise(3000)
    assert b(libc, "getxattr", b"y", b"user.etag", None, 0) == 3000
    assert sorted(b(os.listxattr, "y")) == ["user.empty", "user.etag"]
    b(os.removexattr, descriptor, "user.etag")
    assert a(os.listxattr, "y") == ["user.empty"]
    assert a(os.getxattr, "y", "user.empty") == b""


def test_statx_agrees_with_stat(a, b):
    def statx(descriptor, path, flags):
        basic_stats = 0x7FF
        buffer = ctypes.create_string_buffer(256)
        libc("statx", descriptor, path, flags, basic_stats, buffer)
        mask, links, uid, gid, mode, ino, size = struct.unpack_from("I12xIIIH2xQQ", buffer)
        seconds, nanoseconds = struct.unpack_from("qI", buffer, 112)
        device = os.makedev(*struct.unpack_from("II", buffer, 136))
        assert mask & basic_stats == basic_stats
        return (mode, ino, device, links, uid, gid, size), seconds * 10**9 + nanoseconds

    a(write, "file", noise(CHUNK + 17))
    status = b(os.stat, "file")
    descriptor = b(os.open, "file", os.O_RDONLY)
    expected = (status[:7], status.st_mtime_ns)
    assert b(statx, AT_FDCWD, b"file", 0) == expected
    assert b(statx, descriptor, b"", AT_EMPTY_PATH) == expected


def test_statfs_follows_the_free_space(a, b, arrangement):
    def free_bytes():
        space = os.statvfs(".")
        assert space.f_namemax == 255
        return space.f_bavail * space.f_frsize

    assert b(free_bytes) > 0
    if arrangement == "local":
        return  # Other programs share that disk.
    space = b(os.statvfs, ".")
    assert space.f_blocks * space.f_frsize == 2 << 30, "two nodes of 1G each"
    a(write, "file", noise(32 * CHUNK))
    while_full = b(free_bytes)
    assert while_full <= (2 << 30) - 32 * CHUNK
    a(os.unlink, "file")
    wait_until(lambda: b(free_bytes) >= while_full + 31 * CHUNK, "the space to come back")
