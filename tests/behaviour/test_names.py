"""Names are consistent everywhere at once."""

import ctypes
import os
import socket
import stat
import time

import pytest

from harness.files import (
    AT_FDCWD,
    CHUNK,
    RENAME_NOREPLACE,
    error_of,
    libc,
    names,
    noise,
    read,
    rename_with,
    write,
)


def test_a_name_that_was_missed_appears_at_once(a, b):
    for name in map(str, range(20)):
        assert b(error_of, os.stat, name) == "ENOENT"
        assert b(error_of, read, name) == "ENOENT"
        a(write, name, b"new")
        assert b(read, name) == b"new"


def test_a_name_that_was_used_disappears_at_once(a, b):
    for name in map(str, range(20)):
        a(write, name, b"old")
        assert b(read, name) == b"old"
        a(os.unlink, name)
        assert b(error_of, read, name) == "ENOENT"
        assert b(names) == []


def test_a_name_changes_its_kind(a, b):
    a(write, "x", b"file")
    assert b(read, "x") == b"file"
    a(os.unlink, "x")
    a(os.mkdir, "x")
    b(write, "x/inner", b"inner")
    a(os.rename, "x", "y")
    a(os.symlink, "y/inner", "x")
    assert b(read, "x") == b"inner"


def test_a_checkpoint_directory_is_renamed_while_another_node_has_it_cached(a, b):
    for step in range(5):
        a(os.makedirs, "partial/shards")
        b(write, "partial/shards/1", b"step %d" % step)
        assert b(read, "partial/shards/1") == b"step %d" % step
        a(os.rename, "partial", f"step-{step}")
        assert b(error_of, read, "partial/shards/1") == "ENOENT"
        assert b(error_of, write, "partial/shards/2") == "ENOENT"
    for step in range(5):
        assert b(read, f"step-{step}/shards/1") == b"step %d" % step


def test_a_reader_never_misses_or_mixes_a_file_that_is_being_replaced(a, b):
    def version(number):
        return bytes([number]) * (CHUNK + 5000 if number % 25 == 0 else 9000 + number)

    def replace_again_and_again():
        for number in range(1, 201):
            write("next", version(number))
            os.replace("next", "latest")

    def read_until_the_last():
        number = 0
        while number < 200:
            os.stat("latest")
            data = read("latest")
            assert data[0] >= number, "went back in time"
            number = data[0]
            assert data == version(number), "a mixture"

    a(write, "latest", version(0))
    reader = b.start(read_until_the_last)
    a(replace_again_and_again)
    reader.result()


def test_a_reader_never_misses_a_symlink_that_is_being_replaced(a, b):
    def repoint_again_and_again():
        for target in ["one", "two"] * 75 + ["last"]:
            os.symlink(target, "next")
            os.replace("next", "latest")

    def follow_until_the_last():
        while (target := read("latest")) != b"last":
            assert target in (b"one", b"two")

    for name in ("one", "two", "last"):
        a(write, name, name.encode())
    a(os.symlink, "one", "latest")
    reader = b.start(follow_until_the_last)
    a(repoint_again_and_again)
    reader.result()


def test_two_nodes_cannot_each_move_a_directory_into_the_other(a, b):
    for attempt in range(30):
        x, y = f"{attempt}/x", f"{attempt}/y"
        a(os.makedirs, x)
        b(os.makedirs, y)
        moves = [
            a.start(error_of, os.rename, x, f"{y}/x"),
            b.start(error_of, os.rename, y, f"{x}/y"),
        ]
        errors = [move.result() for move in moves]
        assert errors.count(None) == 1, errors
        assert set(errors) <= {None, "ENOENT", "EINVAL"}
        survivor = f"{y}/x" if errors[0] is None else f"{x}/y"
        for node in (a, b):
            assert node(names, survivor) == []
            assert len(node(names, str(attempt))) == 1


def test_exactly_one_node_wins_each_exclusive_create(a, b):
    def claim(create):
        return {n for n in range(60) if error_of(create, f"{create.__name__}-{n}") is None}

    def exclusive_open(name):
        os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY))

    for create in (exclusive_open, os.mkdir):
        first, second = [call.result() for call in [node.start(claim, create) for node in (a, b)]]
        assert first ^ second == set(range(60))


def test_nodes_that_create_one_name_together_share_one_file(a, b):
    def write_at(offset):
        for name in map(str, range(60)):
            descriptor = os.open(name, os.O_CREAT | os.O_WRONLY)
            os.pwrite(descriptor, b"%d" % offset, offset)
            os.close(descriptor)

    for call in [a.start(write_at, 0), b.start(write_at, 1)]:
        call.result()
    assert a(lambda: {read(name) for name in names()}) == {b"01"}


def test_rmdir_and_a_remote_create_never_both_succeed(a, b):
    for name in map(str, range(40)):
        a(os.mkdir, name)
        calls = [a.start(error_of, os.rmdir, name), b.start(error_of, write, f"{name}/file")]
        assert [call.result() for call in calls] in ([None, "ENOENT"], ["ENOTEMPTY", None])


def test_rename_refuses_what_posix_refuses(a, b):
    a(os.makedirs, "full/inner")
    a(os.mkdir, "empty")
    a(write, "file")
    assert b(error_of, os.rename, "empty", "full") == "ENOTEMPTY"
    assert b(error_of, os.rename, "file", "empty") == "EISDIR"
    assert b(error_of, os.rename, "empty", "file") == "ENOTDIR"
    assert b(error_of, os.rename, "full", "full/inner/deeper") == "EINVAL"
    assert b(error_of, os.rename, "missing", "file") == "ENOENT"
    b(os.rename, "full", "empty")
    assert a(names) == ["empty", "file"]
    assert a(names, "empty") == ["inner"]


def test_rename_noreplace(a, b):
    a(write, "one", b"1")
    a(write, "two", b"2")
    assert b(error_of, rename_with, RENAME_NOREPLACE, "one", "two") == "EEXIST"
    b(rename_with, RENAME_NOREPLACE, "one", "three")
    assert a(lambda: {name: read(name) for name in names()}) == {"two": b"2", "three": b"1"}


def test_hard_links_are_one_file(a, b):
    a(write, "first", b"shared")
    b(os.mkdir, "folder")
    b(os.link, "first", "folder/second")
    assert a(os.stat, "first").st_nlink == 2
    assert a(os.path.samefile, "first", "folder/second")
    b(write, "folder/second", b"changed")
    assert a(read, "first") == b"changed"
    b(os.rename, "first", "folder/second")
    assert a(names) == ["first", "folder"], "a rename between two links does nothing"
    a(os.unlink, "first")
    assert b(os.stat, "folder/second").st_nlink == 1
    assert b(read, "folder/second") == b"changed"
    assert b(error_of, os.link, "folder", "another") == "EPERM"


def test_relative_dangling_and_looping_symlinks(a, b):
    a(os.makedirs, "x/y")
    a(os.symlink, "../../target", "x/y/link")
    assert b(os.readlink, "x/y/link") == "../../target"
    assert b(os.lstat, "x/y/link").st_size == len("../../target")
    assert b(error_of, read, "x/y/link") == "ENOENT"
    assert b(error_of, os.open, "x/y/link", os.O_CREAT | os.O_EXCL) == "EEXIST"
    b(write, "x/y/link", b"through the link")
    assert a(read, "target") == b"through the link"
    assert b(error_of, os.open, "x/y/link", os.O_NOFOLLOW) == "ELOOP"

    a(os.symlink, "x/y", "short")
    assert b(names, "short/..") == ["y"]
    a(os.symlink, "ping", "pong")
    a(os.symlink, "pong", "ping")
    assert b(error_of, os.stat, "ping") == "ELOOP"


def test_symlinks_out_of_the_mount_and_into_it(a, b, tmp_path):
    (tmp_path / "outside").write_bytes(b"outside")
    a(os.symlink, tmp_path, "out")
    assert b(read, "out/outside") == b"outside"
    b(write, "out/created", b"created")
    assert (tmp_path / "created").read_bytes() == b"created"

    a(write, "inside", b"inside")
    (tmp_path / "in").symlink_to(b(os.getcwd))
    assert b(read, tmp_path / "in/inside") == b"inside"
    assert b(read, "out/in/inside") == b"inside"
    b(write, tmp_path / "in/new", b"new")
    assert a(read, "new") == b"new"


def test_inode_numbers_are_stable_and_the_same_everywhere(a, b):
    a(os.mkdir, "folder")
    a(write, "file")
    numbers = a(lambda: {entry.name: entry.inode() for entry in os.scandir()})
    assert len(set(numbers.values())) == 2
    b(write, "file", noise(CHUNK + 1))
    b(os.rename, "file", "folder/file")
    b(os.rename, "folder", "moved")
    for node in (a, b):
        assert node(os.stat, "moved").st_ino == numbers["folder"]
        assert node(os.stat, "moved/file").st_ino == numbers["file"]
        assert node(lambda: os.fstat(os.open("moved/file", os.O_RDONLY))).st_ino == numbers["file"]


def test_odd_and_long_names(a, b):
    odd = [b" ", b"-", b"\xff\xfe", "名前".encode(), b"line\nbreak", b"...", b"n" * 255]
    for name in odd:
        a(write, name, name)
    assert b(names, b".") == sorted(odd)
    assert [b(read, name) for name in odd] == odd
    assert b(error_of, write, "n" * 256) == "ENAMETOOLONG"
    assert b(error_of, read, "-/") == "ENOTDIR"


def test_a_long_listing_survives_removal_under_it(a, b):
    def remove_while_listing():
        removed = []
        for entry in os.scandir():
            os.unlink(entry.name)
            removed.append(entry.name)
        return sorted(removed)

    expected = sorted(f"{number:0100}" for number in range(1200))
    a(lambda: [write(name) for name in expected])
    assert b(remove_while_listing) == expected
    assert a(names) == []


def test_seekdir_and_rewinddir(a, b):
    def take(stream, count):
        name_offset = 19
        entries = (libc("readdir", stream, returns=ctypes.c_void_p) for _ in range(count))
        return [ctypes.string_at(entry + name_offset) for entry in entries if entry]

    a(lambda: [write(f"{number:0100}") for number in range(400)])
    stream = b(libc, "opendir", b".", returns=ctypes.c_void_p)
    head = b(take, stream, 150)
    position = b(libc, "telldir", stream, returns=ctypes.c_long)
    tail = b(take, stream, 300)
    assert len(head + tail) == len(set(head + tail)) == 402

    b(libc, "seekdir", stream, position, returns=None)
    assert b(take, stream, 300) == tail
    a(write, "late")
    b(libc, "rewinddir", stream, returns=None)
    assert sorted(b(take, stream, 450)) == sorted([*head, *tail, b"late"])
    b(libc, "closedir", stream)


def test_a_directories_mtime_moves_with_its_names(a, b):
    changes = [(write, "x"), (os.rename, "x", "y"), (os.unlink, "y")]
    for change in changes * 3:
        before = b(os.stat, ".").st_mtime_ns
        time.sleep(0.012)  # One tick of the coarsest clock that Linux stamps files with.
        a(*change)
        assert b(os.stat, ".").st_mtime_ns > before, change


def test_a_directories_descriptor_follows_it(a, b):
    a(os.mkdir, "before")
    descriptor = b(os.open, "before", os.O_RDONLY | os.O_DIRECTORY)
    a(os.rename, "before", "after")
    b(os.mkdir, "inner", dir_fd=descriptor)
    b(os.fsync, descriptor)
    assert a(names, "after") == ["inner"]
    a(os.rmdir, "after/inner")
    a(os.rmdir, "after")
    assert b(error_of, os.mkdir, "orphan", dir_fd=descriptor) == "ENOENT"


def test_o_path(a, b):
    a(os.mkdir, "folder")
    a(write, "folder/file", b"12345")
    a(os.symlink, "file", "folder/link")
    directory = b(os.open, "folder", os.O_PATH)
    file = b(os.open, "file", os.O_PATH, dir_fd=directory)
    link = b(os.open, "link", os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
    assert b(os.fstat, file).st_size == 5
    assert b(error_of, os.read, file, 1) == "EBADF"
    assert b(read, f"/proc/self/fd/{file}") == b"12345"
    assert stat.S_ISLNK(b(os.fstat, link).st_mode)
    assert b(os.readlink, "", dir_fd=link) == "file"


def test_o_tmpfile(a, b):
    descriptor = a(os.open, ".", os.O_TMPFILE | os.O_RDWR, 0o640)
    a(os.write, descriptor, b"nameless")
    assert a(os.fstat, descriptor).st_nlink == 0
    assert b(names) == []
    follow = 0x400
    a(libc, "linkat", AT_FDCWD, b"/proc/self/fd/%d" % descriptor, AT_FDCWD, b"named", follow)
    a(os.close, descriptor)
    assert b(read, "named") == b"nameless"
    assert b(os.stat, "named").st_mode == stat.S_IFREG | 0o640


def test_fifos_and_sockets_work_on_their_node_and_are_named_on_all(a, beside_a, b):
    a(os.mkfifo, "fifo")
    reader = a.start(read, "fifo")
    beside_a(write, "fifo", b"piped")
    assert reader.result() == b"piped"

    server = a.keep(socket.socket, socket.AF_UNIX, socket.SOCK_DGRAM)
    a(lambda: server.bind("socket"))
    beside_a(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"sent", "socket"))
    assert a(lambda: server.recv(10)) == b"sent"

    assert stat.S_ISFIFO(b(os.stat, "fifo").st_mode)
    assert stat.S_ISSOCK(b(os.stat, "socket").st_mode)


@pytest.mark.parametrize("change", ["replace", "rename", "rename_folder", "overwrite"])
def test_a_file_that_was_read_twice_is_not_found_by_a_stale_path(a, b, change):
    b(os.makedirs, "outer/inner")
    b(write, "outer/inner/file", b"old")
    assert [a(read, "outer/inner/file") for _ in range(3)] == [b"old"] * 3
    if change == "replace":
        b(write, "draft", b"newer")
        b(os.rename, "draft", "outer/inner/file")
    elif change == "overwrite":
        b(write, "outer/inner/file", b"newer")
    else:
        b(os.rename, "outer/inner/file" if change == "rename" else "outer/inner", "moved")
        assert a(read, "moved" if change == "rename" else "moved/file") == b"old"
        assert a(error_of, os.stat, "outer/inner/file") == "ENOENT"
        assert a(error_of, read, "outer/inner/file") == "ENOENT"
        return
    assert a(os.stat, "outer/inner/file").st_size == 5
    assert a(read, "outer/inner/file") == b"newer"
