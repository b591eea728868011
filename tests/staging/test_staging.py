"""Stage-in and stage-out between the mount and a POSIX file system."""

import os
import signal
import subprocess
from collections import Counter

import pytest

from harness import clean_environment, run, wait_until
from harness.faults import corrupt
from harness.files import CHUNK, names, noise, read, write
from harness.trees import (
    WatchedSource,
    contents,
    describe,
    lose_node,
    make_awkward_tree,
    make_files,
)

WAITING = ".mayfly-incomplete"


def inodes(top):
    return {path: path.lstat().st_ino for path in top.rglob("*")}


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_tree_survives_the_round_trip(up, tmp_path, nodes):
    source, copy = tmp_path / "source", tmp_path / "new/copy"
    make_awkward_tree(source)
    instance = up("--stage-in", f"{source}/", "in/data", nodes=nodes)
    assert instance.agent(nodes - 1)(describe, "in/data") == describe(source)
    assert sum(node["stored_bytes"] for node in instance.status()["nodes"]) < 12 * CHUNK

    instance.mayfly("stage-out", "in/data", copy)
    assert describe(copy) == describe(source)
    assert (copy / "sparse").stat().st_blocks * 512 < CHUNK
    assert (copy / "small-sparse").stat().st_blocks * 512 < CHUNK // 8

    before = inodes(copy)
    instance.mayfly("stage-in", source, "in/data")
    instance.mayfly("stage-out", "in/data", copy)
    assert inodes(copy) == before
    assert describe(copy) == describe(source)


@pytest.mark.parametrize("size", [0, 5, 70 * CHUNK + 1])
def test_one_file_takes_the_name_that_it_is_given(instance, tmp_path, size):
    write(tmp_path / "first", noise(size))
    instance.mayfly("stage-in", tmp_path / "first", "folder/second")
    instance.mayfly("stage-out", "folder/second", tmp_path / "out/third")
    assert names(tmp_path / "out") == ["third"]
    assert describe(tmp_path / "out/third") == describe(tmp_path / "first")


def test_all_daemons_share_the_work_and_read_each_byte_once(up, tmp_path):
    source = WatchedSource(tmp_path)
    make_files(source.path, 300, 100, directories=30)
    write(source.path / "large", noise(40 * CHUNK))
    instance = up("--stage-in", source.path, "data", nodes=3, env=source.environment)
    daemons = {node["pid"] for node in instance.status()["nodes"]}
    reads = source.operations("read")
    assert {read.pid for read in reads if read.path.endswith("large")} == daemons
    assert {listing.pid for listing in source.operations("list")} == daemons
    small = Counter(read.pid for read in reads if not read.path.endswith("large"))
    assert all(small[pid] > 60 for pid in daemons)
    assert source.bytes_read() == 300 * 100 + 40 * CHUNK


def test_a_source_that_cannot_fit_is_refused_with_both_sizes(up, tmp_path):
    make_files(tmp_path / "source", 20, CHUNK)
    instance = up("--capacity", "8M")
    refusal = instance.mayfly("stage-in", tmp_path / "source", "data", status=1).stderr
    assert "20.0 MiB" in refusal and "16.0 MiB" in refusal and "--dataset" in refusal


def test_what_cannot_be_read_is_named_and_the_rest_arrives(up, ordinary_mayfly, public_path):
    files = make_files(public_path / "source", 6, 10, directories=3)
    os.mkfifo(public_path / "source/pipe")
    (public_path / "source/0/0").chmod(0)
    (public_path / "source/1").chmod(0)
    instance = up(mayfly=ordinary_mayfly)
    refusal = instance.mayfly("stage-in", public_path / "source", "data", status=1).stderr
    (public_path / "source/1").chmod(0o755)
    assert "data/0/0" in refusal and "data/1" in refusal and "Permission denied" in refusal
    assert instance.shell("find data -type f | sort").split() == [
        f"data/{name}" for name in sorted(files) if name in ("0/3", "2/2", "2/5")
    ]


def test_a_second_stage_out_copies_only_what_differs(instance, tmp_path):
    node, out = instance.agent(), tmp_path / "out"
    files = node(make_files, "results", 5, 1000)
    instance.mayfly("stage-out", "results", out)
    before = inodes(out)

    def rewrite_and_hide_it(path):
        status = os.stat(path)
        write(path, bytes(1000))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    node(write, "results/0/0", b"changed")
    node(rewrite_and_hide_it, "results/0/1")
    node(os.remove, "results/0/2")
    os.truncate(out / "0/3", 10)
    write(out / "theirs", b"kept")
    with open(out / "0/0", "rb") as reader:
        instance.mayfly("stage-out", "results", out)
        assert reader.read() == files["0/0"]
    assert contents(out) == files | {"0/0": b"changed", "0/1": bytes(1000), "theirs": b"kept"}
    assert inodes(out)[out / "0/4"] == before[out / "0/4"]


def test_no_link_at_the_destination_is_followed(instance, tmp_path):
    instance.shell("mkdir -p results/folder; echo new | tee results/file >results/folder/file")
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    out.mkdir()
    elsewhere.mkdir()
    write(elsewhere / "file", b"old")
    (out / "folder").symlink_to(elsewhere)
    (out / "file").symlink_to(elsewhere / "file")
    assert "results/folder" in instance.mayfly("stage-out", "results", out, status=1).stderr
    assert contents(elsewhere) == {"file": b"old"}
    assert read(out / "file") == b"new\n"


def test_the_manifest_passes_sha256sum(up, tmp_path):
    make_awkward_tree(tmp_path / "source")
    os.truncate(tmp_path / "source/sparse", 20 * CHUNK)
    instance = up("--stage-in", tmp_path / "source", "data")
    manifest, out = tmp_path / "SHA256SUMS", tmp_path / "out"
    for _ in ("copied", "unchanged"):
        instance.mayfly("stage-out", "--manifest", manifest, "data", out)
        checked = run("sha256sum", "--check", "--strict", manifest, cwd=out, text=False)
        assert checked.stdout.count(b": OK\n") == 14
    assert b"# 110000 bytes\n" in read(manifest)
    write(out / "a/b/c/deep", bytes(110_000))
    run("sha256sum", "--check", "--status", manifest, cwd=out, status=1)


@pytest.mark.needs_root
def test_a_full_destination_stays_as_it_was_and_a_retry_uses_what_arrived(up, tmp_path):
    files = {"small": b"", "medium": noise(6 * CHUNK), "large": noise(20 * CHUNK)}
    instance = up("--deadline", "2s")
    node = instance.agent()
    node(os.mkdir, "results")
    for name, data in files.items():
        node(write, f"results/{name}", data)
    run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path)
    try:
        write(tmp_path / "large", b"the previous one")
        refusal = instance.mayfly("stage-out", "results", tmp_path, status=1).stderr
        assert "results/large: No space left" in refusal
        assert names(tmp_path) == [WAITING, "large"]
        assert read(tmp_path / "large") == b"the previous one"
        assert contents(tmp_path / WAITING) == {name: files[name] for name in ("small", "medium")}
        waiting = (tmp_path / WAITING / "medium").stat().st_ino
        run("mount", "-o", "remount,size=40m", tmp_path)
        instance.mayfly("stage-out", "results", tmp_path)
        assert names(tmp_path) == sorted(files) and contents(tmp_path) == files
        assert (tmp_path / "medium").stat().st_ino == waiting
    finally:
        run("umount", "--lazy", tmp_path)


def test_a_corrupt_block_is_never_staged_out(up, tmp_path):
    instance = up(nodes=1)
    instance.agent()(make_files, "results", 2, 100_000)
    marker = noise(100_000, seed=1)[50_000:50_032]
    assert corrupt(instance.scratch, marker) == 1
    assert "results/0/1" in instance.mayfly("stage-out", "results", tmp_path, status=1).stderr
    assert contents(tmp_path) == {f"{WAITING}/0/0": noise(100_000, seed=0)}


def test_an_interrupted_stage_in_stops_and_can_be_repeated(up, mayfly, tmp_path):
    source = WatchedSource(tmp_path, microseconds=100_000)
    files = make_files(source.path, 400, 10)
    instance = up(env=source.environment)
    command = [mayfly, "stage-in", "--name", instance.name, source.path, "data"]
    with subprocess.Popen(command, env=clean_environment()) as staging:
        wait_until(source.bytes_read, "the copy to begin")
        staging.send_signal(signal.SIGINT)
    assert staging.returncode != 0
    instance.mayfly("stage-in", source.path, "data")
    assert instance.agent()(contents, "data") == files


def test_a_stage_in_outlasts_a_killed_daemon(up, mayfly, tmp_path):
    source = WatchedSource(tmp_path, microseconds=100_000)
    files = make_files(source.path, 600, 10, directories=3) | {"large": noise(12 * CHUNK)}
    write(source.path / "large", files["large"])
    instance = up(nodes=3, env=source.environment)
    victim = instance.status()["nodes"][2]["pid"]
    command = [mayfly, "stage-in", "--name", instance.name, source.path, "data"]
    with subprocess.Popen(command, env=clean_environment()) as staging:
        wait_until(lambda: len(source.operations("read")) > 50, "the copy to be under way")
        os.kill(victim, signal.SIGKILL)
    assert staging.returncode == 0
    assert instance.agent()(contents, "data") == files


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("copies", [1, 2])
def test_stage_out_saves_what_a_lost_node_has_left(up, tmp_path, copies, lost):
    files = make_files(tmp_path / "source", 200, 100, directories=20) | {"large": noise(30 * CHUNK)}
    write(tmp_path / "source/large", files["large"])
    options = ["--copies", copies, "--deadline", "2s", "--stage-in", tmp_path / "source", "."]
    instance = up(*options, nodes=3)
    lose_node(instance, lost)
    result = instance.mayfly("stage-out", ".", tmp_path / "out", status=2 - copies)
    if copies == 2:
        assert contents(tmp_path / "out") == files
    else:
        assert names(tmp_path / "out") == [WAITING]
        saved = contents(tmp_path / "out" / WAITING)
        assert saved.items() < files.items()
        assert len(saved) > 30 and "large" not in saved
        assert "could not be listed in full" in result.stderr
