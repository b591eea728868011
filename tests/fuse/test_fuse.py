"""What only the FUSE front has: mounting, other users, the kernel's caches, and its daemon's death.

How files behave through it is in tests/behaviour.
"""

import os
import signal
import subprocess
import time

import pytest

from harness import as_ordinary_user, compile_c, mounts_under, run, wait_until
from harness.faults import daemon_pid, private_bytes
from harness.files import CHUNK, error_of, noise, read, write
from harness.fronts import NEEDS_FUSE

pytestmark = NEEDS_FUSE
OWNER, STRANGER = 65534, 1


@pytest.fixture
def site(public_path):
    """Makes mount namespaces that look like a site's node, and returns the words to enter one.

    Name it before `up`, so that it outlasts the instances.
    """
    holders = []

    def make(device_mode, fuse_conf=""):
        (public_path / "fuse.conf").write_text(fuse_conf)
        prepare = f"""
            mkdir dev && mount -t tmpfs tmpfs dev && mknod -m {device_mode} dev/fuse c 10 229
            mount --bind dev/fuse /dev/fuse && mount --bind fuse.conf /etc/fuse.conf
            echo ready && exec cat
        """
        command = ["unshare", "--mount", "sh", "-ec", prepare]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders.append(holder := subprocess.Popen(command, cwd=public_path, **pipes))
        assert holder.stdout.readline() == b"ready\n"
        return ["nsenter", f"--target={holder.pid}", "--mount"]

    yield make
    for holder in holders:
        holder.communicate(timeout=10)


def test_a_mount_keeps_only_the_used_part_of_its_request_buffer(up):
    instance = up(access="fuse")
    instance.shell("echo some > file")
    assert max(private_bytes(node["pid"]) for node in instance.status()["nodes"]) < 12 << 20


@pytest.mark.needs_root
def test_an_ordinary_user_mounts_and_nobody_else_gets_in(site, up, ordinary_mayfly):
    enter = site("666")
    instance = up(access="fuse", mayfly=[*enter, *ordinary_mayfly])
    assert instance.shell("echo mine > file; stat --format=%u file") == f"{OWNER}\n"
    assert instance.shell("cat file", node=1) == "mine\n"
    for other in ([], as_ordinary_user(STRANGER)):
        refused = run(*enter, *other, "cat", instance.mount / "file", status=1)
        assert "Permission denied" in refused.stderr

    mounts = [instance.mount, instance.mount_on(1)]
    instance.down()
    left = run(*enter, "cat", "/proc/self/mounts").stdout.split()
    assert [mount for mount in mounts if str(mount) in left] == []


@pytest.mark.needs_root
@pytest.mark.parametrize("access", ["preload", "fuse"])
def test_modes_bind_the_owner_too(site, up, ordinary_mayfly, access):
    instance = up(access=access, mayfly=[*site("666"), *ordinary_mayfly])
    instance.shell("""
        mkdir closed sealed; touch closed/file sealed/file read-only write-only
        cp /bin/true runnable; cp /bin/true not-runnable
        chmod 600 closed; chmod 500 sealed; chmod 400 read-only; chmod 200 write-only
        chmod 500 runnable; chmod 611 not-runnable
    """)
    instance.shell("./runnable; cat read-only; echo > write-only; test ! -w read-only", node=1)
    for forbidden in [
        "cat closed/file",
        "cd closed",
        "rm -f sealed/file",
        "mkdir sealed/new",
        "echo > read-only",
        "cat write-only",
        "./not-runnable",
    ]:
        assert "Permission denied" in instance.shell(f"! {{ {forbidden}; }} 2>&1", node=1)
    assert "not permitted" in instance.shell("! chown 0 read-only 2>&1", node=1)


@pytest.mark.needs_root
def test_allow_other_lets_others_in_under_the_modes(site, up, ordinary_mayfly):
    enter = site("666", fuse_conf="user_allow_other\n")
    instance = up("--allow-other", access="fuse", mayfly=[*enter, *ordinary_mayfly])
    instance.shell("echo open > open; echo secret > secret; chmod 600 secret; mkdir -m 1777 drop")

    def stranger(script, status=0):
        inside = f"cd {instance.mount_on(1)} && {script}"
        return run(*enter, *as_ordinary_user(STRANGER), "sh", "-c", inside, status=status)

    assert stranger("cat open").stdout == "open\n"
    for forbidden in ("cat secret", "tee open", "touch new", "rm -f open", "chmod 666 open"):
        stranger(forbidden, status=1)
    stranger("echo theirs > drop/file")
    assert instance.shell("stat --format=%u drop/file; cat open") == f"{STRANGER}\nopen\n"


@pytest.mark.needs_root
def test_allow_other_says_what_the_site_must_permit(site, ordinary_mayfly):
    start = ["--access", "fuse", "--allow-other"]
    refused = run(*site("666"), *ordinary_mayfly, "run", *start, "--", "true", status=None)
    assert refused.returncode != 0
    assert "user_allow_other" in refused.stderr


@pytest.mark.needs_root
def test_where_fuse_is_forbidden_auto_falls_back_and_fuse_is_refused(site, ordinary_mayfly):
    mayfly_run = [*site("600"), *ordinary_mayfly, "run", "--nodes", 3]
    job = ["--", "sh", "-c", 'cd "$MAYFLY_MOUNT" && echo works > file && cat file']
    fallen_back = run(*mayfly_run, *job)
    assert fallen_back.stdout == "works\n"
    assert fallen_back.stderr.count("/dev/fuse") == 1

    refused = run(*mayfly_run, "--access", "fuse", *job, status=None)
    assert (refused.returncode != 0, refused.stdout) == (True, "")
    assert "/dev/fuse" in refused.stderr


def test_with_both_a_static_program_sees_the_same_files_at_the_same_path(up, tmp_path):
    source = """
        #include <stdio.h>
        int main(int, char **paths) {
            FILE *from = fopen(paths[1], "r"), *to = fopen(paths[2], "w");
            for (int byte; (byte = fgetc(from)) != EOF;) fputc(byte, to);
            return fclose(to);
        }
    """
    static_cp = compile_c(source, tmp_path / "static-cp", "-static")
    script = f'echo shim > "$PWD/from"; {static_cp} "$PWD/from" "$PWD/to"; cat to'
    assert up(access="both").shell(script, node=1) == "shim\n"


def test_the_kernel_keeps_a_files_pages_until_another_node_changes_it(up, plain):
    def cached_bytes():
        return int(run("fincore", "--bytes", "--noheadings", "--output=RES", path).stdout)

    instance = up(access="fuse")
    path = instance.mount_on(1) / "file"
    plain(write, instance.mount / "file", noise(CHUNK))
    assert plain(read, path) == noise(CHUNK)
    assert cached_bytes() == CHUNK
    plain(write, instance.mount / "file", noise(CHUNK, seed=1))
    assert cached_bytes() == 0
    assert plain(read, path) == noise(CHUNK, seed=1)


def test_the_kernel_answers_for_a_datasets_names_without_the_daemon(up, plain, tmp_path):
    (tmp_path / "class").mkdir()
    (tmp_path / "class/image").write_bytes(b"pixels")
    instance = up("--dataset", tmp_path, "data", access="fuse")
    path = instance.mount / "data/class/image"
    assert plain(os.stat, path).st_size == 6
    daemon = daemon_pid(instance, 0)
    os.kill(daemon, signal.SIGSTOP)
    try:
        assert plain.start(os.stat, path).result(timeout=10).st_size == 6
    finally:
        os.kill(daemon, signal.SIGCONT)


def test_a_silent_peer_gives_eio(up, plain):
    instance = up("--deadline", "2s", access="fuse")
    instance.shell("head -c 20M /dev/zero | tr '\\0' x > file", node=1)
    peer = daemon_pid(instance, 1)
    os.kill(peer, signal.SIGSTOP)
    try:
        assert plain(error_of, read, instance.mount / "file") == "EIO"
    finally:
        os.kill(peer, signal.SIGCONT)
    wait_until(lambda: plain(error_of, read, instance.mount / "file") is None, "the peer")


def test_a_killed_daemon_gives_prompt_errors_and_mounts_again(up, plain):
    def read_until_it_fails(path):
        descriptor = os.open(path, os.O_RDONLY)
        # Past the end, so that the kernel has to ask even when it has every page.
        while not (error := error_of(os.pread, descriptor, 5 * CHUNK, 0)):
            pass
        return error

    instance = up(access="fuse")
    path = instance.mount_on(1) / "file"
    plain(write, path, noise(4 * CHUNK))
    # The daemon is killed while it both fills the kernel's cache and empties it.
    rewrite = "while dd if=file of=file bs=1 count=1 conv=notrunc status=none; do :; done"
    command = [*instance.prefix(0), "sh", "-c", f'cd "$MAYFLY_MOUNT" && {rewrite}']
    with subprocess.Popen(command) as writer:
        try:
            for _ in range(5):
                reader = plain.start(read_until_it_fails, path)
                time.sleep(0.3)
                os.kill(daemon_pid(instance, 1), signal.SIGKILL)
                assert reader.result(timeout=20) in ("ENOTCONN", "ECONNABORTED", "EIO")
                wait_until(lambda: plain(error_of, os.stat, path) is None, "the new mount")
        finally:
            writer.kill()
    assert plain(read, path) == noise(4 * CHUNK)
    assert mounts_under(path.parent) == [str(path.parent)]


def test_a_hung_daemon_is_replaced(up, plain):
    instance = up("--deadline", "2s", access="fuse")
    path = instance.mount / "file"
    plain(write, path, b"kept")
    os.kill(daemon_pid(instance, 0), signal.SIGSTOP)
    assert plain(error_of, read, path) in ("ENOTCONN", "ECONNABORTED")
    wait_until(lambda: plain(error_of, os.stat, path) is None, "the new mount")
    assert plain(read, path) == b"kept"


def test_pages_are_not_trusted_once_the_files_owner_has_restarted(up, plain):
    instance = up(access="fuse", nodes=3)
    here, there = instance.mount, instance.mount_on(1)
    names = [str(number) for number in range(20)]
    plain(lambda: [(write(there / name, b"old"), read(here / name)) for name in names])
    os.kill(daemon_pid(instance, 2), signal.SIGKILL)
    plain(lambda: [write(there / name, b"new") for name in names])
    assert plain(lambda: {read(here / name) for name in names}) == {b"new"}


def test_pages_are_not_trusted_once_the_daemon_has_let_go_of_the_file(up, plain):
    instance = up("--memory", "16M", access="fuse")
    here, there = instance.mount, instance.mount_on(1)
    plain(write, there / "file", b"old")
    assert plain(read, here / "file") == b"old"
    plain(lambda: [write(here / str(number)) for number in range(5000)])
    plain(write, there / "file", b"new")
    assert plain(read, here / "file") == b"new"


def test_down_unmounts_under_a_program_that_still_uses_the_mount(up, plain):
    instance = up(access="fuse")
    descriptor = plain(os.open, instance.mount / "file", os.O_CREAT | os.O_RDWR)
    plain(os.chdir, instance.mount)
    instance.down()
    assert plain(error_of, os.write, descriptor, b"late") == "ENOTCONN"
