"""Reads and writes through the shim: from many threads, behind its back, and with no daemon."""

import collections
import contextlib
import fcntl
import mmap
import os
import resource
import signal

import pytest

from harness import REPOSITORY, Agent, compile_c, wait_until
from harness.files import CHUNK, error_of, libc, noise, read, write

PROGRAMS = REPOSITORY / "tests/programs"


@pytest.fixture(scope="module")
def shim_io(tmp_path_factory):
    output = tmp_path_factory.mktemp("programs") / "shim_io"
    return compile_c(PROGRAMS / "shim_io.c", output, f"-I{PROGRAMS}", "-laio", "-luring")


@contextlib.contextmanager
def stopped_daemon(instance):
    pid = instance.status()["nodes"][0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_one_description_serves_threads_children_and_handlers(shared, shim_io):
    shared.shell(f"{shim_io} writers")
    first_bytes = int(shared.shell(f"{shim_io} readers", node=1))

    data = shared.agent(1)(read, "records")
    records = collections.Counter(data[at : at + 1000] for at in range(0, len(data), 1000))
    assert records.pop(b"!" * 1000) > 0
    assert records == {bytes([letter]) * 1000: 1500 for letter in b"abcdefghz"}
    assert first_bytes == sum(data[::1000])


def test_threads_are_cancelled_where_the_shim_waits(shared, shim_io, tmp_path):
    shared.shell(f"OUTSIDE={tmp_path}/fifo {shim_io} cancellation")


@pytest.mark.parametrize("way", ["aio", "ring", "remap", "splice"])
def test_a_remote_file_is_copied_without_read_or_write(shared, shim_io, way):
    data, remote = noise(3 * CHUNK + 17), shared.agent(1)
    remote(os.mkdir, way)
    remote(write, f"{way}/from", data)
    shared.shell(f"cd {way}; {shim_io} {way}")
    assert remote(read, f"{way}/to") == data


def test_a_write_larger_than_the_arena_from_many_buffers(shared):
    parts = [noise(length, seed=length) for length in (1, 0, 5 * CHUNK + 3, 15 * CHUNK)]

    def write_and_read():
        file = os.open("vectors", os.O_RDWR | os.O_CREAT)
        buffers = [bytearray(len(part)) for part in parts]
        counts = os.writev(file, parts), os.preadv(file, buffers, 0)
        return counts, buffers == parts

    assert shared.agent()(write_and_read) == ((20 * CHUNK + 4,) * 2, True)


def test_a_read_fills_an_unaligned_buffer_no_further_than_its_count(up, tmp_path):
    data, call_bytes = noise(3 * CHUNK + 17), 200 << 10
    write(tmp_path / "sample", data)
    instance = up("--dataset", tmp_path, "data")
    instance.agent(1)(write, "remote", data)

    def read_in_calls(path):
        buffer, found = memoryview(mmap.mmap(-1, 16 + call_bytes))[16:], b""
        with open(path, "rb", buffering=0) as file:
            while True:
                buffer[:] = b"-" * call_bytes
                count = file.readinto(buffer)
                found += buffer[:count]
                assert buffer[count:] == b"-" * (call_bytes - count)
                assert file.tell() == len(found)
                if count == 0:
                    return found

    for path in ["remote", instance.mount / "data/sample"]:
        for node in [instance.agent(0), instance.agent(1)] * 2:
            assert node(read_in_calls, path) == data


def test_the_image_does_not_show_through(shared, tmp_path):
    ficlone, get_flags, fionread = 0x40049409, 0x80086601, 0x541B
    shared.agent(1)(write, "opaque", b"12345")
    node = shared.agent()
    file = node(os.open, "opaque", os.O_RDWR)
    outside = node(os.open, tmp_path / "clone", os.O_RDWR | os.O_CREAT)
    assert node(error_of, fcntl.ioctl, outside, ficlone, file) == "EXDEV"
    assert node(error_of, fcntl.ioctl, file, get_flags, bytes(8)) == "ENOTTY"
    assert node(fcntl.ioctl, file, fionread, bytes(4)) == (5).to_bytes(4, "little")
    assert node(error_of, fcntl.fcntl, file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == "EINVAL"
    assert node(lambda: error_of(libc, "inotify_add_watch", libc("inotify_init"), b".", 2)) in (
        "EOPNOTSUPP",
        "ENOTSUP",
    )


def test_numbers_are_reused_and_the_shim_keeps_none(shared, tmp_path):
    def reuse():
        before = os.listdir("/proc/self/fd")
        inside = os.open("reused", os.O_WRONLY | os.O_CREAT)
        os.write(inside, b"inside")
        high = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 1, 70_000)
        resource.setrlimit(resource.RLIMIT_NOFILE, (high + 1, high + 1))
        os.write(os.dup2(inside, high), b" and high")
        os.closerange(inside, inside + 1)
        os.close(high)
        assert os.listdir("/proc/self/fd") == before

        reader, writer = os.pipe()
        os.write(writer, b"pipe")
        return reader == inside, os.read(reader, 9)

    assert shared.agent()(reuse) == (True, b"pipe")
    assert shared.shell("cat reused", node=1) == "inside and high"


def test_warm_reads_and_clean_closes_need_no_daemon(up, tmp_path):
    write(tmp_path / "sample", noise(110_000))
    instance = up("--dataset", tmp_path, "data")
    instance.agent(1)(write, "warm", noise(2 * CHUNK))
    instance.shell("mkdir staged; printf small > staged/sample", node=1)
    node = instance.agent()
    file = node(os.open, "warm", os.O_RDONLY)
    for _ in range(2):
        node(read, "staged/sample")
        node(read, "data/sample")
        node(lambda: [os.pread(file, 4096, at) for at in range(0, 2 * CHUNK, 4096)])

    with stopped_daemon(instance):
        assert node(os.pread, file, CHUNK, 5) == noise(2 * CHUNK)[5 : CHUNK + 5]
        assert node(os.fstat, file).st_size == 2 * CHUNK
        node(os.close, file)
        assert node(read, "data/sample") == noise(110_000)
        assert node(read, "staged/sample") == b"small"
        assert node(os.stat, instance.mount / "staged/sample").st_size == 5


def test_numbered_files_are_fetched_ahead_and_still_follow_their_writer(instance):
    reader, writer = instance.agent(), instance.agent(1)
    names = [f"part-{number:03}.bin" for number in range(0, 120, 2)]
    writer(lambda: [write(name, noise(5000, seed=seed)) for seed, name in enumerate(names)])

    def fetched():
        return instance.status()["nodes"][0]["activity"]["fetched_bytes"]

    def remote(count):
        """The bytes that node 1 stores, which is named by the top of an inode's number."""
        homes = reader(lambda: [os.stat(name).st_ino >> 48 for name in names[:count]])
        return 5000 * homes.count(1)

    assert reader(lambda: list(map(read, names[:40]))) == [noise(5000, seed=n) for n in range(40)]
    wait_until(lambda: fetched() >= remote(50), "the next files to be fetched")

    writer(write, names[41], b"rewritten")
    writer(os.remove, names[42])
    writer(os.rename, names[59], names[43])
    assert reader(lambda: [read(names[41]), error_of(read, names[42]), read(names[43])]) == [
        b"rewritten",
        "ENOENT",
        noise(5000, seed=59),
    ]


def test_a_warm_file_obeys_modes_that_another_node_sets(up, ordinary_mayfly):
    instance = up(mayfly=ordinary_mayfly)
    instance.shell("mkdir folder; printf small > folder/file", node=1)
    for path in ["folder/file", "folder"]:
        assert instance.shell("cat folder/file folder/file") == "small" * 2
        instance.shell(f"chmod 0 {path}", node=1)
        assert instance.shell("cat folder/file folder/file 2>&1 || :").count("denied") == 2
        instance.shell(f"chmod 700 {path}", node=1)


def test_a_program_carries_on_over_a_restart_of_its_daemon(instance):
    node = instance.agent()
    file = node(os.open, "kept", os.O_RDWR | os.O_CREAT)
    node(os.write, file, b"before ")
    newcomer = instance.agent()
    with stopped_daemon(instance) as pid:
        waiting = node.start(lambda: (os.write(file, b"during "), os.mkdir("once")))
        attaching = newcomer.start(lambda: os.system("mkdir new"))
        assert not waiting.is_done(within=0.3)
        os.kill(pid, signal.SIGKILL)
    waiting.result()
    assert attaching.result() == 0
    node(os.write, file, b"after")
    node(os.close, file)
    assert instance.shell("cat kept; ls", node=1) == "before during afterkept\nnew\nonce\n"


def test_a_silent_daemon_gives_eio_until_it_is_back(up):
    instance = up("--deadline", "1s", nodes=1)
    node = instance.agent()
    with stopped_daemon(instance):
        assert node(error_of, os.stat, "missing") == "EIO"
        # More calls than there are slots, and than could each wait for the deadline.
        assert node(lambda: {error_of(os.stat, "missing") for _ in range(500)}) == {"EIO"}
    wait_until(lambda: node(error_of, os.stat, "missing") == "ENOENT", "the daemon to answer")


def test_a_program_that_waits_for_its_daemon_can_be_terminated(instance):
    node = instance.agent()
    with stopped_daemon(instance):
        assert not node.start(os.stat, "missing").is_done(within=0.2)
        node.process.terminate()
        assert node.process.wait(10) == -signal.SIGTERM


def test_calls_fail_once_the_instance_is_down(instance):
    survivor = Agent(instance.prefix())
    file = survivor(os.open, instance.mount / "file", os.O_WRONLY | os.O_CREAT)
    instance.down()
    assert survivor(error_of, os.write, file, b"late") == "EIO"
    assert survivor(error_of, write, instance.mount / "late") == "EIO"
    survivor.exit()
