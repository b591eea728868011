"""Paths with the shim alone: the working directory, the ways in and out, and /proc."""

import ctypes
import fcntl
import os
import socket
from pathlib import Path

import pytest

from harness import run
from harness.files import error_of, libc, names, read, write


@pytest.fixture
def node(shared, request):
    """An agent in a directory of its own."""
    agent = shared.agent()
    agent(os.mkdir, request.node.name)
    agent(os.chdir, request.node.name)
    yield agent
    agent.exit()


@pytest.fixture
def here(shared, request):
    """The path of that directory."""
    return shared.mount / request.node.name


def test_the_working_directory_follows_a_rename_on_another_node(shared, node, here):
    node(os.makedirs, "a/b")
    node(os.chdir, "a/b")
    assert node(os.getcwd) == f"{here}/a/b"

    shared.exec("mv", here / "a", here / "c", node=1)
    node(write, "file")
    assert node(os.getcwd) == f"{here}/c/b"
    assert node(os.readlink, "/proc/self/cwd") == f"{here}/c/b"
    assert node(names, here / "c/b") == ["file"]


def test_a_removed_working_directory_has_no_path_and_takes_no_names(node):
    node(os.mkdir, "gone")
    node(os.chdir, "gone")
    node(os.rmdir, "../gone")
    assert node(error_of, os.getcwd) == "ENOENT"
    assert node(error_of, write, "file") == "ENOENT"


def test_chdir_refuses_what_is_no_directory(node, here):
    node(write, "file")
    assert node(error_of, os.chdir, "file") == "ENOTDIR"
    assert node(error_of, os.chdir, "missing") == "ENOENT"
    assert node(lambda: error_of(os.fchdir, os.open("file", os.O_PATH))) == "ENOTDIR"
    assert node(os.getcwd) == str(here)


def test_dot_dot_leaves_the_mount_and_comes_back(shared, node, here):
    node(write, "../../beside", b"outside")
    assert (shared.directory / "beside").read_bytes() == b"outside"
    node(os.rename, "../../beside", "../../renamed")
    node(os.unlink, shared.directory / "renamed")

    node(write, f"../../mount/{here.name}/file", b"inside")
    assert node(read, "file") == b"inside"
    node(os.chdir, "../..")
    assert node(os.getcwd) == str(shared.directory)


@pytest.mark.parametrize(
    "way", ["relative", "dotted", "descriptor", "link_to_top", "link_below", "linked_parent"]
)
def test_every_way_in_from_outside(shared, node, here, tmp_path, way):
    (tmp_path / "top").symlink_to(shared.mount)
    (tmp_path / "below").symlink_to(os.path.relpath(here, tmp_path))
    (tmp_path / "parent").symlink_to(shared.directory)
    directory = node(os.open, shared.directory, os.O_RDONLY)
    node(os.chdir, shared.directory)
    path = {
        "relative": f"mount/{here.name}",
        "dotted": f"/{shared.directory}/scratch/../mount/./{here.name}",
        "descriptor": f"/proc/self/fd/{directory}/mount/{here.name}",
        "link_to_top": f"{tmp_path}/top/{here.name}",
        "link_below": f"{tmp_path}/below",
        "linked_parent": f"{tmp_path}/parent/mount/{here.name}",
    }[way]

    node(os.mkdir, f"{path}/folder")
    node(write, f"{path}/draft", b"text")
    node(os.rename, f"{path}/draft", f"{path}/file")
    assert node(names, path) == node(names, here) == ["file", "folder"]
    assert node(read, f"{path}/file") == b"text"
    assert node(os.path.samefile, path, here)
    assert node(os.path.realpath, path) == str(here)
    assert node(os.path.getsize, f"{path}/file") == 4
    node(os.unlink, f"{path}/file")
    node(os.rmdir, f"{path}/folder")
    assert node(names, here) == []


@pytest.mark.parametrize("end", ["", "/", "/."], ids=["bare", "slash", "dot"])
def test_a_roundabout_path_to_the_top_shows_and_spares_the_mount(shared, node, end):
    top = f"/usr/..{shared.mount}{end}"
    # The second time, the shim knows the page that the path lies in, and asks the kernel at once.
    for _ in range(2):
        assert node(os.path.samefile, top, shared.mount)
        assert node(error_of, os.unlink, top) == "EISDIR"
        assert node(error_of, os.rmdir, top) == ("EINVAL" if end == "/." else "EBUSY")


def roundabout_ways_to_the_top(shared, tmp_path):
    (tmp_path / "top").symlink_to(shared.mount)
    (tmp_path / "parent").symlink_to(shared.directory)
    direct = [f"{shared.directory}//mount", f"{shared.directory}/./mount", f"/usr/..{shared.mount}"]
    linked = [f"{tmp_path}/top", f"{tmp_path}/parent/mount"]
    return [way + end for way in direct + linked for end in ["", "/", "/.", "/.//./"]]


def test_a_file_made_at_the_top_by_a_roundabout_path_is_in_the_mount(shared, node, tmp_path):
    for top in roundabout_ways_to_the_top(shared, tmp_path):
        node(write, f"{top}/roundabout", b"text")
        assert node(read, shared.mount / "roundabout") == b"text", top
        node(os.unlink, shared.mount / "roundabout")
        assert names(shared.mount) == []


@pytest.mark.parametrize("flags", [os.O_RDONLY, os.O_DIRECTORY, os.O_PATH, os.O_NOFOLLOW])
def test_the_top_opened_by_a_roundabout_path_is_the_mounts(shared, node, here, tmp_path, flags):
    def use(top):
        def with_top(first_use):
            directory = os.open(top, flags)
            try:
                return first_use(directory), os.get_inheritable(directory)
            finally:
                os.close(directory)

        def create(directory):
            os.close(os.open("through-a-descriptor", os.O_CREAT | os.O_EXCL, dir_fd=directory))
            os.unlink(here.parent / "through-a-descriptor")
            return True

        def list_it(directory):
            # `listdir` would begin with `fstat`.
            records = ctypes.create_string_buffer(1 << 16)
            return libc("getdents64", directory, records, 1 << 16) and name.encode() in records.raw

        name = here.name
        uses = [
            lambda directory: os.path.samestat(os.fstat(directory), os.stat(here.parent)),
            create,
        ]
        uses += [lambda directory: os.path.samestat(os.stat(name, dir_fd=directory), os.stat(here))]
        return {with_top(each) for each in uses + [list_it] * (flags != os.O_PATH)}

    for top in roundabout_ways_to_the_top(shared, tmp_path):
        if flags != os.O_NOFOLLOW or not os.path.islink(top):
            assert node(use, top) == {(True, False)}, top
    assert names(shared.mount) == []


def on_descriptor(function):
    def call(top, *arguments):
        directory = os.open(top, os.O_RDONLY)
        try:
            return function(directory, *arguments)
        finally:
            os.close(directory)

    return call


def test_the_tops_attributes_and_locks_are_the_mounts_by_any_path(shared, node, tmp_path):
    def change(top, number, wrap):
        wrap(os.utime)(top, (number, number))
        wrap(os.setxattr)(top, "user.way", b"%d" % number)
        wrap(os.chmod)(top, 0o700 + number % 64)
        status = os.stat(mount)
        assert (status.st_atime, status.st_mode & 0o777) == (number, 0o700 + number % 64)
        assert wrap(os.getxattr)(top, "user.way") == os.getxattr(mount, "user.way")
        assert wrap(os.statvfs)(top).f_flag == os.statvfs(mount).f_flag
        os.removexattr(mount, "user.way")

    def is_locked_by(directory):
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return error_of(on_descriptor(fcntl.flock), mount, fcntl.LOCK_EX | fcntl.LOCK_NB)

    mount = shared.mount
    real, mode = mount.stat(), node(os.stat, mount).st_mode
    for number, top in enumerate(roundabout_ways_to_the_top(shared, tmp_path)):
        node(change, top, 2 * number, lambda function: function)
        node(change, top, 2 * number + 1, on_descriptor)
        assert node(on_descriptor(is_locked_by), top) == "EAGAIN", top
    node(os.chmod, mount, mode)
    assert mount.stat().st_ctime_ns == real.st_ctime_ns


def test_a_link_to_the_top_never_reaches_the_real_directory(shared, node, tmp_path):
    (tmp_path / "top").symlink_to(shared.mount)
    (tmp_path / "dangling").symlink_to(shared.mount / "through-a-link")
    node(write, tmp_path / "dangling")
    node(write, tmp_path / "top/through-the-top")
    node(os.mkdir, tmp_path / "top/folder-through-the-top")

    made = {"through-a-link", "through-the-top", "folder-through-the-top"}
    assert made <= set(node(names, tmp_path / "top"))
    assert node(os.path.samefile, tmp_path / "top", shared.mount)
    assert names(shared.mount) == []


def test_chmod_changes_what_a_link_leads_to_on_either_side(node, here, tmp_path):
    def modes(way, target):
        before = os.lstat(way).st_mode
        os.chmod(way, 0o640)
        assert os.path.samestat(os.lstat(way), os.stat(target)) or os.lstat(way).st_mode == before
        first = os.stat(target).st_mode
        directory = os.open(way.parent, os.O_DIRECTORY)
        os.chmod(way.name, 0o604, dir_fd=directory)
        os.close(directory)
        return first & 0o777, os.stat(target).st_mode & 0o777

    for side, target in {"in": here / "file", "out": tmp_path / "file"}.items():
        node(write, target)
        (tmp_path / f"{side}-link").symlink_to(target)
        (tmp_path / f"{side}-folder").symlink_to(target.parent)
        held = node(os.open, target, os.O_RDONLY)
        ways = [target, tmp_path / f"{side}-link", tmp_path / f"{side}-folder/file"]
        for way in [*ways, Path(f"/proc/self/fd/{held}")]:
            assert node(modes, way, target) == (0o640, 0o604), way
    assert node(error_of, os.chmod, tmp_path / "missing", 0) == "ENOENT"


def test_a_descriptor_seen_to_be_outside_is_forgotten_with_its_number(shared, node, here, tmp_path):
    def lists_the_mount(top):
        outside = os.open(tmp_path, os.O_RDONLY)
        os.fstat(outside)
        os.close(outside)
        again = os.open(top, os.O_RDONLY)
        found = (again == outside, here.name in os.listdir(again))
        os.close(again)
        return found

    for top in roundabout_ways_to_the_top(shared, tmp_path):
        assert node(lists_the_mount, top) == (True, True), top


def test_a_slash_after_a_link_leads_in_as_on_a_local_disk(node, here, tmp_path):
    def results(directory, link):
        os.mkdir(directory)
        os.symlink(directory, link)
        write(directory / "file")
        path = f"{link}/"
        os.utime(path, (5, 5), follow_symlinks=False)
        seen = [os.stat(directory).st_atime, os.path.samestat(os.lstat(path), os.stat(directory))]
        seen += [os.listdir(os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))]
        os.unlink(directory / "file")
        seen += [error_of(call, path) for call in (os.readlink, os.rmdir, os.unlink, os.mkdir)]
        seen += [error_of(os.rename, path, f"{link}-moved"), os.path.isdir(directory)]
        os.rmdir(directory)
        return [*seen, error_of(os.mkdir, path), error_of(os.lstat, path)]

    expected = results(tmp_path / "folder", tmp_path / "local")
    assert node(results, here / "folder", tmp_path / "link") == expected


def test_links_that_loop_through_both_sides(node, here, tmp_path):
    (tmp_path / "out").symlink_to(here / "in")
    node(os.symlink, tmp_path / "out", "in")
    assert node(error_of, read, "in") == "ELOOP"


def test_names_cannot_cross_the_mount(node, tmp_path):
    node(write, "inside")
    write(tmp_path / "outside")
    assert node(error_of, os.rename, "inside", tmp_path / "new") == "EXDEV"
    assert node(error_of, os.rename, tmp_path / "outside", "new") == "EXDEV"
    assert node(error_of, os.link, "inside", tmp_path / "new") == "EXDEV"
    assert node(error_of, os.rename, "missing", tmp_path / "new") == "EXDEV"
    assert node(error_of, os.rename, "missing/name", tmp_path / "new") == "ENOENT"


def test_proc_shows_and_reopens_the_mounts_files(shared, node, here):
    node(write, "file", b"a long first version")
    file = node(os.open, "file", os.O_RDONLY)
    directory = node(os.open, ".", os.O_RDONLY)
    assert node(os.readlink, f"/proc/self/fd/{file}") == f"{here}/file"
    assert node(read, f"/proc/self/fd/{directory}/file") == b"a long first version"

    node(write, f"/dev/fd/{file}", b"second")
    assert shared.exec("cat", here / "file", node=1).stdout == "second"
    node(os.unlink, "file")
    assert node(os.readlink, f"/proc/self/fd/{file}").endswith(" (deleted)")
    assert node(read, f"/proc/self/fd/{file}") == b"second"


def test_dev_stdin_and_stdout(shared):
    shared.shell("echo first > source", node=1)
    shared.shell("cp /dev/stdin /dev/stdout < source > copy; (echo second >> /dev/stdout) >> copy")
    assert shared.shell("cat copy", node=1) == "first\nsecond\n"


def test_a_socket_knows_its_name_and_takes_datagrams(node, here):
    def exchange():
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
            server.bind("s")
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
                client.sendto(b"one", "s")
                client.sendmsg([b"two"], [], 0, "s")
                assert error_of(client.bind, "s") == "EADDRINUSE"
            return server.getsockname(), server.recv(9), server.recv(9)

    node(os.chdir, "..")
    assert node(exchange) == (f"{here.parent}/s", b"one", b"two")


def test_sockets_work_when_the_scratch_path_is_too_long_for_an_address(mayfly, tmp_path):
    scratch = tmp_path / ("s" * 120)
    scratch.mkdir()
    program = """if True:
        import os, socket
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind(os.environ["MAYFLY_MOUNT"] + "/s")
        server.listen()
        client.connect(server.getsockname())
    """
    run(mayfly, "run", "--access", "preload", "--scratch", scratch, "--", "python", "-c", program)


def test_bad_pointers_give_efault_on_both_sides(node):
    file = node(os.open, "file", os.O_RDWR | os.O_CREAT)
    for bad in (0, 0xDEADC0DE):
        assert node(error_of, libc, "unlink", bad) == "EFAULT"
        assert node(error_of, libc, "stat", b".", bad) == "EFAULT"
        assert node(error_of, libc, "write", file, bad, 10) == "EFAULT"
    assert node(os.lseek, file, 0, os.SEEK_CUR) == node(os.path.getsize, "file") == 0


def test_outside_the_mount_errors_are_the_kernels_own(node, tmp_path):
    write(tmp_path / "file")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("missing/file")
    (tmp_path / "link").symlink_to("file")
    paths = ["missing/file", "file/", "file/x", "loop", "dangling", "link", ".", "x" * 256]
    paths = ["", "/", "x/" * 2500, *(f"{tmp_path}/{path}" for path in paths)]
    flags = [os.O_RDONLY, os.O_WRONLY, os.O_DIRECTORY, os.O_NOFOLLOW, os.O_PATH | os.O_RDWR]
    flags += [os.O_CREAT | os.O_EXCL, os.O_RDONLY | 1 << 29]

    def errors():
        calls = [os.stat, os.lstat, os.readlink, os.listdir, os.mkdir, os.statvfs]
        calls += [lambda path, flag=flag: os.close(os.open(path, flag)) for flag in flags]
        return [[error_of(call, path) for call in calls] for path in paths]

    assert node(errors) == errors()


def test_with_no_instance_the_shim_does_nothing(shared, tmp_path):
    shim = shared.exec("printenv", "LD_PRELOAD").stdout.strip()
    stale = {"LD_PRELOAD": shim, "MAYFLY_MOUNT": tmp_path, "MAYFLY_NODE_DIR": tmp_path / "gone"}
    result = run("sh", "-c", f"echo text > {tmp_path}/file; env -i /usr/bin/env", env=stale)
    assert (result.stdout, result.stderr, read(tmp_path / "file")) == ("", "", b"text\n")


def test_the_trace_shows_served_and_refused_calls_only(shared, tmp_path):
    command = ["cat", shared.mount / "no\nsuch", "/etc/passwd"]
    assert "mayfly[" not in shared.exec(*command, status=1).stderr

    traced = shared.exec(*command, status=1, env={"MAYFLY_TRACE": 1}).stderr
    assert f'openat(AT_FDCWD, "{shared.mount}/no\\nsuch", 0x0, 00) = ENOENT\n' in traced
    assert "passwd" not in traced

    log = Path(tmp_path, "trace")
    assert "mayfly[" not in shared.exec(*command, status=1, env={"MAYFLY_TRACE": log}).stderr
    assert "= ENOENT" in log.read_text()


@pytest.mark.needs_root
def test_listings_where_scratch_refuses_large_directory_offsets(mayfly, tmp_path):
    disk, scratch = tmp_path / "disk", tmp_path / "scratch"
    scratch.mkdir()
    run("mkfs.ext4", "-q", "-O", "^dir_index", disk, "128M")
    program = """if True:
        import os
        os.chdir(os.environ["MAYFLY_MOUNT"])
        for number in range(300):
            os.mkdir(f"{number:0200}")
        folder = os.open(".", os.O_RDONLY)
        print(len(set(os.listdir(folder))), len(os.listdir(folder)))
    """
    job = [
        mayfly,
        "run",
        "--access",
        "preload",
        "--scratch",
        scratch,
        "--",
        "python",
        "-c",
        program,
    ]
    mounted = ["unshare", "--mount", "sh", "-c", f'mount -o loop {disk} {scratch} && "$@"', "sh"]
    assert run(*mounted, *job).stdout == "300 300\n"
