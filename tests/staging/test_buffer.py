"""A buffer: old files come as they are used, and the job's changes go back to its source."""

import errno
import json
import mmap
import os
import signal
import struct
import time

import pytest

from harness import run, wait_until
from harness.faults import check, daemon_pid
from harness.files import CHUNK, error_of, map_file, names, noise, read, store, write
from harness.trees import (
    WatchedSource,
    contents,
    describe,
    lose_node,
    make_awkward_tree,
    make_files,
)

LARGE = noise(3 * CHUNK + 5)


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "run"
    (source / "old/deep").mkdir(parents=True)
    for name, data in {"log": b"one\n", "old/large": LARGE, "old/deep/small": b"small"}.items():
        write(source / name, data)
    return source


def agents_in(instance, directory):
    agents = [instance.agent(node) for node in range(instance.nodes)]
    for agent in agents:
        agent(os.chdir, directory)
    return agents


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def identities(top):
    statuses = {path: path.lstat() for path in top.rglob("*") if not path.is_dir()}
    return {path: (it.st_ino, it.st_ctime_ns) for path, it in statuses.items()}


def test_every_node_sees_the_source_as_it_is_and_nothing_is_rewritten(up, tmp_path):
    source = tmp_path / "run"
    make_awkward_tree(source)
    expected, before = describe(source, hard_links=False), identities(source)
    instance = up("--buffer", source)
    for node in range(2):
        assert instance.agent(node)(describe, source, hard_links=False) == expected
    instance.down()
    assert (describe(source, hard_links=False), identities(source)) == (expected, before)


def test_the_start_looks_at_nothing_in_the_source(up, tmp_path):
    source = WatchedSource(tmp_path)
    files = make_files(source.path, 200, 10, directories=10)
    instance = up("--buffer", source.path, env=source.environment)
    assert instance.agent(1)(read, source.path / "3/13") == files["3/13"]
    instance.down()
    used = {os.path.relpath(it.path, source.path) for it in source.operations()}
    assert {path for path in used if not path.startswith(".")} <= {"3", "3/13"}
    assert source.bytes_read() == 10


@pytest.mark.parametrize("path", [[], ["ckpt"]])
def test_old_files_are_appended_to_renamed_and_deleted(up, source, path):
    write(source / "untouched", b"same")
    before = identities(source)[source / "untouched"]
    instance = up("--buffer", source, *path)
    a, b = agents_in(instance, path[0] if path else source)
    a(append, "log", b"two\n")
    b(append, "log", b"three\n")
    a(os.rename, "old", "renamed")
    b(os.unlink, "renamed/deep/small")
    a(write, "new", b"new")
    expected = {"log": b"one\ntwo\nthree\n", "renamed/large": LARGE, "new": b"new"}
    expected["untouched"] = b"same"
    instance.drain()
    assert contents(source) == b(contents, ".") == expected
    check(instance)
    instance.down()
    assert names(source) == ["log", "new", "renamed", "untouched"]
    assert identities(source)[source / "untouched"] == before


def test_old_files_are_changed_in_the_middle_cut_and_mapped(up, source):
    for name in ("middle", "cut", "mapped", "emptied"):
        write(source / name, LARGE)
    instance = up("--buffer", source)
    a, b = agents_in(instance, source)
    assert b(read, "middle") == LARGE

    def change():
        with open("middle", "r+b") as file:
            os.pwrite(file.fileno(), b"xyz", CHUNK - 1)
        os.truncate("cut", CHUNK + 7)
        with map_file("mapped") as view:
            store(view, 2 * CHUNK, b"abc")
        write("emptied", b"anew")

    a(change)
    expected = {
        "middle": LARGE[: CHUNK - 1] + b"xyz" + LARGE[CHUNK + 2 :],
        "cut": LARGE[: CHUNK + 7],
        "mapped": LARGE[: 2 * CHUNK] + b"abc" + LARGE[2 * CHUNK + 3 :],
        "emptied": b"anew",
    }
    assert b(contents, ".").items() >= expected.items()
    instance.down()
    assert contents(source).items() >= expected.items()


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_file_that_is_mapped_at_an_exit_is_finished_and_at_a_kill_is_not(mayfly, source, ending):
    program = f"""if True:
        import mmap, os
        view = mmap.mmap(os.open("log", os.O_RDWR), 0)
        view[:3] = b"two"
        {ending}
        os._exit(0)"""
    start = ["--access", "preload", "--buffer", "."]
    run(mayfly, "run", *start, "--", "python", "-c", program, cwd=source, status=None)
    logs = {path.name: read(path) for path in source.glob("log*")}
    killed = {"log": b"one\n", "log.unfinished": b"two\n"}
    assert logs == ({"log": b"two\n"} if ending == "pass" else killed)


def test_a_folder_with_names_that_were_never_used_is_not_empty(up, source):
    a, b = agents_in(up("--buffer", source), source)
    assert a(error_of, os.rmdir, "old/deep") == "ENOTEMPTY"
    assert b(error_of, os.mkdir, "log") == "EEXIST"
    assert b(error_of, os.open, "old/large", os.O_CREAT | os.O_EXCL) == "EEXIST"


def test_an_old_file_stays_readable_while_it_is_open(up, source):
    instance = up("--buffer", source)
    a, b = agents_in(instance, source)
    descriptor = a(os.open, "old/large", os.O_RDONLY)
    b(os.unlink, "old/large")
    instance.drain()
    assert not (source / "old/large").exists()
    assert a(os.pread, descriptor, len(LARGE), 0) == LARGE


def test_a_file_that_is_rewritten_keeps_its_acl_and_attributes(up, source):
    nobody = 0xFFFFFFFF
    entries = [(1, 6, nobody), (2, 4, 4242), (4, 4, nobody), (0x10, 4, nobody), (0x20, 4, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    attributes = {"system.posix_acl_access": acl, "user.origin": b"run 6"}
    for name in ("log", "old/deep/small"):
        for attribute in attributes.items():
            os.setxattr(source / name, *attribute)
    instance = up("--buffer", source)
    instance.shell(f"cd {source}; echo 2 > log; echo 2 > new; mv new old/deep/small")
    instance.drain()
    instance.shell(f"echo 3 > {source}/log")
    instance.down()
    assert read(source / "log") == b"3\n"
    kept = {it: os.getxattr(source / "log", it) for it in os.listxattr(source / "log")}
    assert kept == attributes
    assert os.listxattr(source / "old/deep/small") == []


def test_a_new_file_stays_on_its_writers_node(up, source):
    instance = up("--buffer", source, nodes=3)
    instance.agent(2)(write, source / "old/shard", noise(12 * CHUNK))
    chunks = [node["stored_bytes"] // CHUNK for node in instance.status()["nodes"]]
    # The first chunk lies with the name, on any node.
    assert chunks in ([1, 0, 11], [0, 1, 11], [0, 0, 12])


def test_a_missing_source_is_missing_until_the_job_makes_it(up, tmp_path):
    source, unused = tmp_path / "runs/7", tmp_path / "unused"
    instance = up("--buffer", source, "--buffer", unused)
    assert instance.agent(0)(error_of, os.stat, source) == "ENOENT"
    instance.agent(1)(os.mkdir, source, 0o750)
    instance.agent(0)(write, source / "first", b"1")
    instance.down()
    assert (contents(source), source.stat().st_mode & 0o777) == ({"first": b"1"}, 0o750)
    assert not unused.exists()


def test_a_missing_source_that_somebody_else_makes_is_seen(up, tmp_path):
    source = tmp_path / "run"
    instance = up("--buffer", source)
    agent = instance.agent(1)
    assert not agent(os.path.exists, source)
    source.mkdir()
    write(source / "theirs", b"1")
    wait_until(lambda: agent(os.path.exists, source / "theirs"), "the source to be seen")
    agent(write, source / "ours", b"2")
    instance.down()
    assert contents(source) == {"theirs": b"1", "ours": b"2"}


@pytest.mark.parametrize("then", ["true", "mkdir $0; echo anew > $0/log"])
def test_the_job_removes_the_whole_folder(up, source, then):
    instance = up("--buffer", source)
    instance.exec("sh", "-ec", f"rm -r $0; {then}", source)
    instance.down()
    assert not source.exists() if then == "true" else contents(source) == {"log": b"anew\n"}


def test_what_others_add_is_seen_and_never_deleted(up, source):
    instance = up("--buffer", source)
    a, b = agents_in(instance, source)
    assert not a(os.path.exists, "stop")
    write(source / "stop", b"now")
    wait_until(lambda: a(os.path.exists, "stop"), "the new name to be seen")
    assert b(names) == ["log", "old", "stop"]
    daemons = [daemon_pid(instance, rank) for rank in range(2)]
    instance.exec("rm", "-r", source / "old")
    for pid in daemons:
        os.kill(pid, signal.SIGSTOP)
    (source / "old").mkdir(exist_ok=True)
    write(source / "old/unseen", b"theirs")
    for pid in daemons:
        os.kill(pid, signal.SIGCONT)
    instance.down()
    assert contents(source) == {"log": b"one\n", "stop": b"now", "old/unseen": b"theirs"}


def test_a_file_that_somebody_else_keeps_writing_is_followed(up, source):
    instance = up("--buffer", source)
    agent = instance.agent(1)
    assert agent(read, source / "log") == b"one\n"
    append(source / "log", b"two\n")
    wait_until(lambda: agent(read, source / "log") == b"one\ntwo\n", "the new line to be seen")
    assert "conflict" not in instance.down().stderr
    assert read(source / "log") == b"one\ntwo\n"


def test_both_versions_of_a_file_are_kept_and_the_job_says_so(up, source):
    instance = up("--buffer", source)
    agent = instance.agent(1)
    old, new = (agent.keep(open, source / name, "wb") for name in ("log", "new"))
    for name in ("log", "new"):
        write(source / name, b"their " + name.encode())
    agent(lambda: [(file.write(b"ours"), file.close()) for file in (old, new)])
    said = instance.down().stderr
    for name in ("log", "new"):
        assert read(source / name) == b"ours"
        assert read(source / f"{name}.conflict") == b"their " + name.encode()
        assert f"conflict: {source / name}: " in said and f"{name}.conflict" in said


def test_a_deletion_spares_what_somebody_else_has_changed(up, source):
    instance = up("--buffer", source)
    agent = instance.agent(1)
    agent(write, source / "log", b"ours")
    instance.drain()
    write(source / "log", b"theirs, and longer")
    agent(os.unlink, source / "log")
    assert "theirs stays" in instance.down().stderr
    assert read(source / "log") == b"theirs, and longer"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_restarted_daemon_forgets_no_change(up, source, rank):
    instance = up("--buffer", source)
    a, b = agents_in(instance, source)
    a(os.unlink, "log")
    b(os.rename, "old/large", "large")
    killed = daemon_pid(instance, rank)
    os.kill(killed, signal.SIGKILL)
    wait_until(lambda: daemon_pid(instance, rank) != killed, "the restart")
    a(append, "old/deep/small", b"er")
    expected = {"large": LARGE, "old/deep/small": b"smaller"}
    assert b(contents, ".") == expected
    instance.down()
    assert contents(source) == expected


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("rank", range(3))
def test_a_lost_node_costs_no_file_at_the_source(up, source, copies, rank):
    old = make_files(source, 30, 10, directories=3) | contents(source)
    instance = up("--buffer", source, "--copies", copies, "--deadline", "1s", nodes=3)
    agent = instance.agent((rank + 1) % 3)
    assert agent(contents, source) == old
    new = agent(make_files, source / "step-1", 9, 10)
    agent(os.unlink, source / "log")
    lose_node(instance, rank)
    if instance.down(status=None).returncode:
        assert copies == 1
        instance.down("--discard")
    found = {path: data for path, data in contents(source).items() if not path.startswith(".may")}
    final = {path: data for path, data in old.items() if path != "log"}
    final |= {f"step-1/{path}": data for path, data in new.items()}
    if copies == 2 or "log" not in found:
        assert found == final
    assert old.items() - {("log", old["log"])} <= found.items() <= (old | final).items()


@pytest.mark.parametrize("rank", range(3))
def test_with_two_copies_renamed_old_files_arrive_after_a_loss(up, tmp_path, rank):
    old = make_files(tmp_path, 12, 1000, directories=1)
    instance = up("--buffer", tmp_path, "--copies", 2, "--deadline", "1s", nodes=3)
    agent = instance.agent((rank + 1) % 3)
    agent(lambda: [os.rename(tmp_path / name, tmp_path / f"{name}.old") for name in old])
    lose_node(instance, rank)
    instance.down()
    assert contents(tmp_path) == {f"{name}.old": data for name, data in old.items()}


def test_an_old_file_of_a_lost_node_is_read_and_its_mapping_does_not_hang(up, tmp_path):
    old = make_files(tmp_path, 16, CHUNK, directories=1)
    instance = up("--buffer", tmp_path, "--copies", 2, "--deadline", "1s")
    agent = instance.agent(0)
    descriptors = {name: agent(os.open, tmp_path / name, os.O_RDONLY) for name in old}
    lose_node(instance, 1)
    time.sleep(1)

    def map_whole(descriptor):
        try:
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)[:]
        except OSError as error:
            return errno.errorcode[error.errno]

    for name, descriptor in descriptors.items():
        assert agent(map_whole, descriptor) in (old[name], "EIO")
        assert agent(os.pread, descriptor, 2 * CHUNK, 0) == old[name]
    instance.down()


def test_a_prefix_in_s3(up, bucket):
    for key, data in {"log": b"one\n", "old/large": LARGE, "gone": b"x", "same": b"y"}.items():
        bucket.put(f"run/{key}", data)
    instance = up("--buffer", f"{bucket.url}/run", "ckpt", env=bucket.environment)
    a, b = agents_in(instance, "ckpt")
    assert b(names) == ["gone", "log", "old", "same"]
    a(append, "log", b"two\n")
    b(os.rename, "old/large", "large")
    b(os.rmdir, "old")
    a(os.unlink, "gone")
    instance.drain()
    assert a(read, "large") == LARGE
    instance.down()
    found = {key: bucket.get(key) for key in bucket.keys()}
    assert found == {"run/log": b"one\ntwo\n", "run/large": LARGE, "run/same": b"y"}


def test_the_summary_and_the_report_say_whether_mayfly_has_helped(mayfly, source, tmp_path):
    program = f"""if True:
        import mmap, os, time
        os.chdir({str(source)!r})
        for epoch in range(2):
            open("old/large", "rb").read()
        with open("old/large", "rb") as file:
            for twice in range(2):
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:]
        os.mkdir("step-1")
        for shard in range(2):
            with open(f"step-1/{{shard}}", "wb") as file:
                file.write(bytes(2 << 20))
                time.sleep(0.1)
                file.write(b"end")
    """
    reports = [word for name in ("r.json", "r.html") for word in ("--report", tmp_path / name)]
    start = ["--access", "preload", "--buffer", source, *reports]
    said = run(mayfly, "run", *start, "--", "python", "-c", program).stderr
    report = json.loads(read(tmp_path / "r.json"))
    assert report["activity"]["read_of_sources"] == {"files": 3, "bytes": 3 * len(LARGE)}
    spared, staging = report["spared"], report["nodes"][0]["staging"]
    assert (spared["files"], spared["bytes"]) == (2, 2 * len(LARGE))
    assert spared["seconds"] == pytest.approx(2 * staging["dataset_source_seconds"])
    [checkpoint] = staging["drains"][0]["checkpoints"]
    assert (checkpoint["path"], checkpoint["saved"]["files"]) == ("step-1", 2)
    assert 0.2 <= checkpoint["held_seconds"] < checkpoint["arrived_seconds"]
    for text in (said, read(tmp_path / "r.html").decode()):
        assert "spared the sources 2 file reads and 6.0 MiB" in text
        assert f"{source}/step-1" in text and ".in-place" not in text
