"""Links from outside into the mount: the shim follows them, or leaves them to FUSE where it can."""

import ctypes
import fcntl
import os
import random
import re
import signal
import stat

import pytest

from harness import REPOSITORY, compile_c, run
from harness.commands import mounts_under, wait_until
from harness.faults import daemon_pid
from harness.files import AT_FDCWD, PAGE, error_of, libc, names, read, write
from harness.fronts import NEEDS_FUSE

WITH_FUSE = pytest.param("both", marks=NEEDS_FUSE)
SYS_STAT = 4


def restart_daemon(instance):
    """Returns once FUSE serves `file` again."""
    old = daemon_pid(instance, 0)
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: daemon_pid(instance, 0) != old, "the new daemon")
    wait_until(lambda: os.path.exists(instance.mount / "file"), "the new mount")


def random_calls(seed, top, outside):
    """Uses `top` and `outside` through links to both, and returns all that can be seen of that."""
    directory = f"folder{seed}"
    os.makedirs(f"{top}/{directory}")
    os.makedirs(f"{outside}/real")
    links = {"top": top, "below": f"{top}/{directory}", "chain": "below", "near": "real"}
    links |= {"to-a": f"{top}/{directory}/a", "to-b": "real/b"}
    for name, target in links.items():
        os.symlink(target, f"{outside}/{name}")
    os.chdir(outside)
    opened = os.open(outside, os.O_DIRECTORY)
    copy = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC)
    ways = [f"top/{directory}", "below", "chain", "near", "real", f"{top}/{directory}"]
    ways += [os.path.relpath(f"{top}/{directory}", outside)]
    choose = random.Random(seed).choice

    def kind_and_mode(path, at, follow):
        return os.stat(path, dir_fd=at, follow_symlinks=follow).st_mode

    def create(path, at):
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644, dir_fd=at))

    def set_time(path, at):
        os.utime(path, (7, 7), dir_fd=at)
        return os.stat(path, dir_fd=at).st_mtime

    def rename(path, at):
        os.rename(path, f"{os.path.dirname(path)}/{choose('abc')}", src_dir_fd=at, dst_dir_fd=at)

    following = [create, set_time, lambda path, at: kind_and_mode(path, at, True)]
    following += [lambda path, at: os.close(os.open(path, os.O_RDONLY, dir_fd=at))]
    following += [lambda path, at: os.chmod(path, choose([0o700, 0o750]), dir_fd=at)]
    following += [lambda path, at: os.access(path, os.F_OK, dir_fd=at)]
    on_entries = [rename, lambda path, at: kind_and_mode(path, at, False)]
    for call in (os.mkdir, os.rmdir, os.unlink, os.readlink):
        on_entries.append(lambda path, at, call=call: call(path, dir_fd=at))

    seen = []
    for _ in range(400):
        call = choose(following + on_entries)
        path = f"{choose(ways)}/{choose('abc')}"
        if call in following:
            path = choose([path, path, "to-a", "to-b"])
        start, at = choose([(outside, None), ("", None), ("", opened), ("", copy)])
        try:
            seen.append(call(os.path.join(start, path), at))
        except OSError as error:
            seen.append(error.strerror)
    os.close(opened)
    os.close(copy)
    os.chdir("/")
    return seen, names(f"{top}/{directory}"), names(f"{outside}/real")


@pytest.mark.parametrize("seed", range(5))
def test_random_calls_through_links_do_as_on_a_local_disk(
    either, outsider, tmp_path, seed, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    expected = random_calls(seed, str(tmp_path / "local"), str(tmp_path / "beside-local"))
    assert outsider(random_calls, seed, str(either.mount), str(tmp_path / "beside")) == expected
    assert either.agent(1)(names, f"folder{seed}") == expected[1]


def test_one_name_in_a_directory_outside_can_be_the_mount(either, outsider):
    def seen_from_parent():
        parent = os.open(mount.parent, os.O_DIRECTORY)
        os.chdir(mount.parent)
        for time, at in enumerate([parent, None] * 2):
            os.utime(mount.name, (time, time), dir_fd=at, follow_symlinks=False)
            found = os.lstat(mount.name, dir_fd=at)
            assert os.path.samestat(found, os.stat(mount)) and found.st_atime == time
            assert error_of(os.rmdir, mount.name, dir_fd=at) == "EBUSY"
        return True

    mount = either.mount
    assert outsider(seen_from_parent)


def test_no_shortcut_misses_the_mount(either, tmp_path):
    programs = REPOSITORY / "tests/programs"
    program = compile_c(programs / "shortcuts.c", tmp_path / "shortcuts", f"-I{programs}")
    (tmp_path / "top").symlink_to(either.mount)
    either.shell("printf hello > hello")
    assert either.exec(program, either.mount / "hello", tmp_path, cwd="/").stderr == ""


def is_one_file(path, other):
    """Compares what each form of `stat` says of two paths, twice, as the first teaches the shim."""
    directory, name = os.path.split(path)
    opened = os.open(path, os.O_RDONLY)
    expected = os.stat(other)
    found = []
    for _ in range(2):
        found += [os.stat(path), os.fstat(opened), os.stat(os.path.relpath(path))]
        assert error_of(os.stat, f"{directory}/no-{name}") == "ENOENT"
    os.close(opened)
    return all(os.path.samestat(status, expected) for status in found)


def test_a_file_is_itself_by_way_of_a_link(either, outsider, tmp_path):
    inside = either.mount / "only-copy"
    outsider(write, inside, b"text")
    (tmp_path / "top").symlink_to(either.mount)
    (tmp_path / "file").symlink_to(inside)
    for way in (tmp_path / "top/only-copy", tmp_path / "file"):
        assert outsider(is_one_file, way, inside)
        assert "are the same file" in either.shell(f"cd /; ! cp {way} {inside} 2>&1")
        assert outsider(read, inside) == b"text"


@pytest.mark.needs_root
def test_a_process_keeps_its_device_number_when_fuse_comes_back_with_another(up, tmp_path):
    instance = up(access="both")
    inside, linked = instance.mount / "file", tmp_path / "top/file"
    (tmp_path / "top").symlink_to(instance.mount)
    agent = instance.agent()
    agent(os.chdir, "/")
    agent(write, inside)
    before = agent(os.stat, inside).st_dev
    assert before == os.stat(inside).st_dev

    # The old mount keeps its number while something is open on it.
    held = os.open(instance.mount, os.O_PATH)
    restart_daemon(instance)
    os.close(held)
    assert os.stat(inside).st_dev != before == agent(os.stat, inside).st_dev
    assert agent(is_one_file, linked, inside)
    assert (
        instance.shell(f"cd /; stat -c %d {linked} {inside} | uniq")
        == f"{os.stat(inside).st_dev}\n"
    )


def mode_by_old_stat(path):
    status = ctypes.create_string_buffer(144)
    libc("syscall", SYS_STAT, os.fsencode(path), status)
    return int.from_bytes(status[24:28], "little")


def mode_by_statx(path):
    status = ctypes.create_string_buffer(256)
    libc("statx", AT_FDCWD, os.fsencode(path), 0, 0x7FF, status)
    return int.from_bytes(status[28:30], "little")


def mode_by_stat(path):
    return os.stat(path).st_mode


@pytest.mark.parametrize("mode_of", [mode_by_stat, mode_by_old_stat, mode_by_statx])
def test_stat_still_follows_links_after_it_has_missed(either, outsider, tmp_path, mode_of):
    def after_misses(path):
        for _ in range(3):
            assert error_of(mode_of, tmp_path / "missing") == "ENOENT"
        return error_of(mode_of, path) or mode_of(path)

    inside = either.mount / mode_of.__name__
    outsider(write, inside)
    outsider(os.chmod, inside, 0o604)
    outsider(os.chmod, either.mount, 0o751)
    write(tmp_path / "file")
    targets = {"in": inside, "out": "file", "top": either.mount, "nowhere": f"{inside}-missing"}
    for name, target in targets.items():
        (tmp_path / name).symlink_to(target)
    expected = {"in": stat.S_IFREG | 0o604, f"top/{inside.name}": stat.S_IFREG | 0o604}
    expected |= dict.fromkeys(["top", "top/", "top/."], stat.S_IFDIR | 0o751)
    expected |= dict.fromkeys(["file", "out"], mode_of(tmp_path / "file"))
    expected |= {"nowhere": "ENOENT", "top/missing": "ENOENT", "in/": "ENOTDIR"}
    assert {way: outsider(after_misses, f"{tmp_path}/{way}") for way in expected} == expected


def test_links_to_a_processs_own_output_and_working_directory(either, outsider, tmp_path):
    def change_output():
        kept, log = os.dup(2), os.open(mount / "log", os.O_CREAT | os.O_WRONLY)
        os.dup2(log, 2)
        os.chmod(tmp_path / "output", 0o640)
        os.utime(tmp_path / "output", (9, 9))
        os.dup2(kept, 2)

    def make_in_working_directory():
        os.mkdir(mount / "entered")
        os.chdir(mount / "entered")
        os.mkdir(tmp_path / "cwd/made")
        return os.path.isdir(tmp_path / "cwd/made")

    mount = either.mount
    (tmp_path / "output").symlink_to("/dev/stderr")
    (tmp_path / "cwd").symlink_to("/proc/self/cwd")
    assert outsider(error_of, os.mkdir, tmp_path) == "EEXIST"
    outsider(change_output)
    assert outsider(make_in_working_directory)
    assert either.shell("stat -c '%a %Y' log; ls entered", node=1) == "640 9\nmade\n"


def test_a_descriptors_link_and_copy_follow_what_its_number_is_on(either, outsider, tmp_path):
    def change_twice(path, mode):
        opened = os.open(path, os.O_CREAT | os.O_RDWR)
        copy = fcntl.fcntl(opened, fcntl.F_DUPFD)
        os.chmod(f"/proc/self/fd/{opened}", mode)
        os.utime(copy, (mode, mode))
        os.close(opened)
        os.close(copy)
        status = os.stat(path)
        return opened, copy, (status.st_mode & 0o777, status.st_mtime) == (mode, mode)

    first = outsider(change_twice, tmp_path / "file", 0o640)
    assert first[2] and outsider(change_twice, either.mount / "renumbered", 0o604) == first


@pytest.mark.needs_root
def test_links_work_in_a_container_that_lacks_the_fuse_mount(up, tmp_path):
    instance = up(access="both")
    (tmp_path / "top").symlink_to(instance.mount)
    hide = f'mount -t tmpfs -o ro none {instance.mount} && "$@"'
    container = ["unshare", "--mount", "sh", "-c", hide, "sh", *instance.prefix()]
    program = """if True:
        import os
        os.mkdir("top/draft")
        os.mkdir("top/spare")
        os.rename("top/draft", "top/made")
        os.rmdir("top/spare")
        assert os.path.isdir("top/made")
    """
    run(*container, "python", "-c", program, cwd=tmp_path)
    assert names(instance.mount) == ["made"]


@pytest.mark.parametrize("access", [WITH_FUSE])
@pytest.mark.parametrize("loss", ["restart", "unmount"])
def test_links_work_once_the_fuse_mount_has_gone(up, tmp_path, access, loss):
    instance = up(access=access)
    (tmp_path / "top").symlink_to(instance.mount)
    agent = instance.agent()
    agent(os.chdir, "/")
    agent(write, instance.mount / "file", b"text")
    assert agent(read, tmp_path / "top/file") == b"text"
    agent(os.mkdir, tmp_path / "top/before")

    if loss == "restart":
        restart_daemon(instance)
    else:
        run("fusermount3", "-u", instance.mount)
        assert str(instance.mount) not in mounts_under(instance.directory)
    wait_until(lambda: agent(os.path.exists, tmp_path / "top/file"), "the link to work", 5)
    agent(os.mkdir, tmp_path / "top/after")
    assert instance.shell("ls", node=1).split() == ["after", "before", "file"]


NEEDS_NO_LOOK = """
    folder = os.dup(os.open(top, os.O_DIRECTORY))
    os.mkdir("folder", dir_fd=folder)
    os.lstat("folder", dir_fd=folder)
    os.utime("folder", dir_fd=folder, follow_symlinks=False)
    os.rename("folder", "moved", src_dir_fd=folder, dst_dir_fd=folder)
    os.chmod(f"/proc/self/fd/{folder}", 0o700)
    os.rename(f"{top}/moved", f"{top}/again")
    os.rmdir("again", dir_fd=folder)
"""
NEEDS_FUSE_OR_A_LOOK = """
    assert not os.path.exists(f"{top}/missing/file") and not os.access(f"{top}/missing", 0)
    os.mkdir(f"{top}/folder")
    os.utime(f"{top}/folder")
    os.listxattr(f"{top}/folder")
    os.symlink("folder", f"{top}/link")
    os.chmod(f"{top}/link", 0o700)
    os.rename(f"{top}/link", f"{top}/moved")
    os.unlink(f"{top}/moved")
    os.rmdir(f"{top}/folder")
"""


def test_calls_outside_take_no_others_with_them(either, tmp_path):
    def calls_in(rounds, prefix):
        work = NEEDS_NO_LOOK + NEEDS_FUSE_OR_A_LOOK * (either.access == "both")
        program = f"import os\ntop = '{tmp_path}'\nfor _ in range({rounds}):{work}"
        trace = ["strace", "--trace=%file,%desc", "--quiet=all"]
        traced = run(*prefix, *trace, "/usr/bin/python3", "-I", "-c", program, cwd="/")
        return len(re.findall(r"^\w+\(", traced.stderr, re.MULTILINE))

    calls_in(1, either.prefix())
    plain, shim = (calls_in(101, it) - calls_in(1, it) for it in ([], either.prefix()))
    # A path that lies at the very end of a page of memory takes the long way.
    assert 900 <= plain <= shim < plain + 50


def test_a_program_that_stays_outside_maps_no_more_than_a_page_of_the_instance(either, tmp_path):
    program = f"import os; os.mkdir('{tmp_path}/made'); print(open('/proc/self/maps').read())"
    maps = either.exec("/usr/bin/python3", "-I", "-c", program, cwd="/").stdout
    spans = re.findall(r"^(\w+)-(\w+) .*/shared-cache$", maps, re.MULTILINE)
    sizes = [int(end, 16) - int(start, 16) for start, end in spans]
    assert sizes == [PAGE] * (either.access == "both")
