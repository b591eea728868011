"""The shim and FUSE side by side on one node: one file system, with one set of locks."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import signal
import struct

import pytest

from harness import wait_until
from harness.faults import daemon_pid
from harness.files import AT_FDCWD, CHUNK, PAGE, error_of, libc, map_file, read, store, write
from harness.fronts import NEEDS_FUSE

pytestmark = NEEDS_FUSE
FRONTS = ["shim", "fuse"]
either_way = pytest.mark.parametrize(("first", "second"), [FRONTS, FRONTS[::-1]])


@either_way
@pytest.mark.parametrize("access", [os.O_RDONLY, os.O_RDWR], ids=["read-only", "read-write"])
def test_each_change_is_seen_at_once_through_the_other_front(on, first, second, access):
    writer, reader = on(first), on(second)
    writer(write, "file", b"000")
    written, watched = writer(os.open, "file", os.O_RDWR), reader(os.open, "file", access)
    view = reader.keep(mmap.mmap, watched, 3, access=mmap.ACCESS_READ)
    for number in range(100, 150):
        writer(os.pwrite, written, b"%d" % number, 0)
        assert reader(lambda: (os.pread(watched, 9, 0), view[:])) == (b"%d" % number,) * 2
    appended = writer(os.open, "file", os.O_WRONLY | os.O_APPEND)
    for change, expected in [
        (lambda: os.pwrite(written, b"x", PAGE), b"149".ljust(PAGE, b"\0") + b"x"),
        (lambda: os.ftruncate(written, 2), b"14"),
        (lambda: os.write(appended, b"ab"), b"14ab"),
        (lambda: libc("fallocate", written, 3, 1, 2), b"1\0\0b"),
        (lambda: write("file", b"new"), b"new"),
    ]:
        writer(change)
        assert reader(os.pread, watched, 2 * PAGE, 0) == expected
        assert reader(os.fstat, watched).st_size == len(expected)


def test_a_write_that_is_not_committed_is_seen_by_a_new_open_through_fuse(on):
    writer, reader = on("shim"), on("fuse")
    written = writer(os.open, "file", os.O_CREAT | os.O_WRONLY)
    for number in range(100, 130):
        writer(os.pwrite, written, b"%d" % number, 0)
        assert reader(read, "file") == b"%d" % number


@either_way
@pytest.mark.parametrize("opened", ["before", "after"])
def test_a_mapping_and_a_descriptor_on_the_other_front_are_coherent(on, first, second, opened):
    mapper, other = on(first), on(second)
    mapper(write, "file", bytes(2 * PAGE))
    if opened == "before":
        descriptor = other(os.open, "file", os.O_RDWR)
        other(os.pread, descriptor, PAGE, 0)
    view = mapper.keep(map_file, "file")
    if opened == "after":
        descriptor = other(os.open, "file", os.O_RDWR)
    for number in range(10, 40):
        mapper(store, view, 0, b"%d" % number)
        assert other(os.pread, descriptor, 2, 0) == b"%d" % number
        mapper(store, view, 2, b"mapped")
        other(os.pwrite, descriptor, b"%d" % number, 4)
        assert mapper(lambda: view[:8]) == b"%dma%ded" % (number, number)


def try_flock(descriptor, mode):
    return error_of(fcntl.flock, descriptor, mode | fcntl.LOCK_NB)


@either_way
@pytest.mark.parametrize("ending", ["unlock", "close", "kill"])
def test_a_directorys_lock_holds_between_the_fronts(on, first, second, ending):
    holder, other = on(first), on(second)
    held, wanted = (agent(os.open, ".", os.O_RDONLY) for agent in (holder, other))
    assert holder(try_flock, held, fcntl.LOCK_SH) is other(try_flock, wanted, fcntl.LOCK_SH) is None
    assert other(try_flock, wanted, fcntl.LOCK_EX) == "EAGAIN"
    assert holder(try_flock, held, fcntl.LOCK_EX) is None
    assert other(try_flock, wanted, fcntl.LOCK_SH) == "EAGAIN"
    if ending == "kill":
        waiter = other.start(fcntl.flock, wanted, fcntl.LOCK_EX)
        assert not waiter.is_done(within=0.2)
        holder.kill()
        waiter.result()
    else:
        holder(os.close, held) if ending == "close" else holder(fcntl.flock, held, fcntl.LOCK_UN)
        assert other(try_flock, wanted, fcntl.LOCK_EX) is None


def test_a_lock_that_close_has_freed_through_fuse_is_free_on_another_node(both, on):
    def hand_back_and_forth(paths):
        for turn in range(400):
            descriptor = os.open(paths[turn % 2], os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.close(descriptor)

    agent = on("fuse")
    agent(write, "lock", b"x")
    name = f"{os.path.basename(agent(os.getcwd))}/lock"
    agent(hand_back_and_forth, [both.mount_on(node) / name for node in range(2)])


@pytest.mark.parametrize("holding", FRONTS)
@pytest.mark.parametrize("asking", FRONTS)
def test_getlk_names_the_holder_only_on_its_own_node(on, holding, asking):
    def holder_of(path):
        request = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        answer = fcntl.fcntl(os.open(path, os.O_RDWR), fcntl.F_GETLK, request)
        return struct.unpack("hhqqi4x", answer)[::4]

    holder = on(holding)
    holder(lambda: fcntl.lockf(os.open("lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX))
    assert on(asking)(holder_of, "lock") == (fcntl.F_WRLCK, holder(os.getpid))
    assert on(asking, 1)(holder_of, "lock") == (fcntl.F_WRLCK, 0)


EVENTS = {2: "modify", 4: "attrib", 8: "close", 0x40: "from", 0x80: "to"}
EVENTS |= {0x100: "create", 0x200: "delete"}


@pytest.mark.parametrize("front", FRONTS)
def test_inotify_reports_the_changes_of_either_front(on, front):
    def next_events(count):
        events = []
        while len(events) < count and select.select([queue], [], [], 20)[0]:
            _, mask, _, _, name = struct.unpack("iIII16s", os.read(queue, 32))
            events.append(f"{EVENTS[mask & 0xFFF]} {name.rstrip(bytes(1)).decode()}")
        return events

    watcher, changer = on("shim"), on(front)
    log = changer(os.open, "log", os.O_CREAT | os.O_WRONLY)
    queue = watcher(libc, "inotify_init")
    assert watcher(error_of, libc, "inotify_add_watch", queue, b"missing", 2) == "ENOENT"
    watcher(libc, "inotify_add_watch", queue, b".", sum(EVENTS))
    for change, expected in [
        (lambda: os.write(log, b"line"), ["modify log"]),
        (lambda: os.close(log), ["close log"]),
        (lambda: write("new", b"bytes"), ["create new", "modify new", "close new"]),
        (lambda: os.chmod("new", 0o400), ["attrib new"]),
        (lambda: os.replace("new", "log"), ["from new", "to log"]),
        (lambda: os.mkdir("folder"), ["create folder"]),
        (lambda: (write("folder/deep"), os.symlink("log", "link")), ["create link"]),
        (lambda: (os.remove("folder/deep"), os.rmdir("folder")), ["delete folder"]),
        (lambda: os.remove("link"), ["delete link"]),
    ]:
        changer(change)
        assert watcher(next_events, len(expected)) == expected
    assert on("fuse")(lambda: (os.listdir(), read("log"))) == (["log"], b"bytes")


def test_the_rules_of_openat2_are_left_to_fuse(on):
    no_symlinks, beneath, in_root, openat2 = 4, 8, 16, 437

    def read_by(start, path, rules):
        start = os.open(start, os.O_PATH) if start else AT_FDCWD
        how = ctypes.create_string_buffer(struct.pack("QQQ", os.O_RDONLY, 0, rules))
        with contextlib.suppress(OSError):
            return os.read(libc("syscall", openat2, start, path.encode(), how, 24), 9)
        return error_of(libc, "syscall", openat2, start, path.encode(), how, 24)

    agent = on("shim")
    agent(lambda: (os.mkdir("root"), write("root/file", b"in"), write("file", b"out")))
    agent(os.symlink, "/file", "root/link")
    for start, path, rules, expected in [
        (None, "root/file", beneath, b"in"),
        (None, f"{agent(os.getcwd)}/file", no_symlinks, b"out"),
        ("root", "../file", beneath, "EXDEV"),
        ("root", "../file", in_root, b"in"),
        ("root", "/link", in_root, b"in"),
        ("root", "link", no_symlinks, "ELOOP"),
    ]:
        assert agent(read_by, start, path, rules) == expected, (start, path, rules)


def restart(instance, node, agent):
    before = daemon_pid(instance, node)
    os.kill(before, signal.SIGKILL)
    wait_until(lambda: daemon_pid(instance, node) != before, "a new daemon")
    mount = instance.mount_on(node)
    wait_until(lambda: agent(os.path.ismount, mount), "the new mount")


def test_open_files_give_no_old_bytes_after_their_daemon_is_killed(up, plain):
    def loads(view):
        if (child := os.fork()) == 0:
            os._exit(view[0])
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    instance = up(access="fuse")
    here, there = (instance.mount_on(node) / "file" for node in range(2))
    plain(write, there, b"old" * PAGE)
    descriptor = plain(os.open, here, os.O_RDONLY)
    view = plain.keep(mmap.mmap, descriptor, 0, access=mmap.ACCESS_READ)
    assert plain(lambda: (view[:3], os.pread(descriptor, 3, 0))) == (b"old", b"old")
    restart(instance, 0, plain)
    plain(write, there, b"new" * PAGE)
    assert plain(error_of, os.pread, descriptor, 3, 0) == "ENOTCONN"
    assert plain(lambda: error_of(os.sendfile, os.pipe()[1], descriptor, 0, 3)) is not None
    assert plain(loads, view) == -signal.SIGBUS
    assert plain(read, here) == b"new" * PAGE


def test_mappings_and_directory_locks_on_the_shim_outlast_their_daemon(up, plain):
    instance = up(access="both")
    agents = [instance.agent(node) for node in range(2)]
    agents[0](write, "array", b"-" * 3 * CHUNK)
    views = [agent.keep(map_file, "array") for agent in agents]
    agents[1](lambda: fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX))
    places = range(0, 3 * CHUNK, CHUNK)
    for index, agent in enumerate(agents):
        agent(lambda at: [store(views[at], place + at, b"%d" % at) for place in places], index)
    restart(instance, 1, plain)
    for agent, view in zip(agents, views, strict=True):
        agent(mmap.mmap.flush, view)
    assert agents[0](read, "array") == b"01".ljust(CHUNK, b"-") * 3

    def is_locked(path):
        descriptor = os.open(path, os.O_RDONLY)
        error = try_flock(descriptor, fcntl.LOCK_SH)
        os.close(descriptor)
        return error == "EAGAIN"

    assert plain(is_locked, instance.mount_on(1))
