"""Scratch that is corrupted or fills up, and `mayfly check`."""

import os
import tempfile
from pathlib import Path

import pytest

from harness import run, undocumented, wait_until
from harness.faults import check, corrupt, daemon_log
from harness.files import CHUNK, PAGE, error_of, noise, read, write
from harness.trees import contents, make_files

DATA = noise(50 * PAGE)
MARKER = DATA[20 * PAGE + 7 :][:32]


def paths(findings):
    return [finding["path"] for finding in findings]


def plant(instance):
    """Writes a file that no node has cached. Returns its owner, and the other of two nodes."""
    writer = instance.agent()
    writer(os.mkdir, "folder")
    writer(write, "folder/file", DATA)
    owner = writer(os.stat, "folder/file").st_ino >> 48
    return owner, 1 - owner


def scratch(instance, rank):
    return Path(instance.status()["nodes"][rank]["scratch"])


def test_check_counts_a_sound_instance(up):
    instance = up("--copies", 2)
    instance.agent()(make_files, ".", 540, 10, directories=3)
    report = check(instance)
    assert (report["entries"], report["inodes"], report["bytes"]) == (543, 544, 540 * PAGE)
    assert report["damaged"] == report["repaired"] == report["unchecked"] == []
    assert report["version"] == 1
    assert undocumented(report, "failures.md") == set()
    assert "543 names" in instance.mayfly("check").stdout


def test_with_one_copy_corruption_gives_eio_and_names_the_path(instance):
    owner, other = plant(instance)
    assert corrupt(instance.scratch, MARKER) == 1
    reader = instance.agent(other)
    descriptor = reader(os.open, "folder/file", os.O_RDWR)
    assert reader(error_of, os.pread, descriptor, PAGE, 20 * PAGE) == "EIO"
    assert reader(os.pread, descriptor, PAGE, 21 * PAGE) == DATA[21 * PAGE : 22 * PAGE]
    assert '"folder/file"' in daemon_log(instance).read_text()

    (finding,) = check(instance, status=1)["damaged"]
    assert (finding["path"], finding["rank"]) == ("folder/file", owner)
    assert str(20 * PAGE) in finding["reason"]
    assert 'damaged: "folder/file"' in instance.mayfly("check", status=1).stdout

    # A write beside the corruption must not give the block a checksum that fits it.
    assert (
        reader(error_of, lambda: (os.pwrite(descriptor, b"x", 20 * PAGE), os.fsync(descriptor)))
        == "EIO"
    )
    reader(write, "folder/file", DATA)
    assert check(instance)["damaged"] == []


def test_with_two_copies_a_read_repairs_corruption(up):
    instance = up("--copies", 2)
    owner, other = plant(instance)
    assert corrupt(scratch(instance, owner), MARKER) == 1
    assert instance.agent(other)(read, "folder/file") == DATA
    (backing_file,) = (scratch(instance, owner) / "backing").glob("*i")
    wait_until(lambda: backing_file.read_bytes() == DATA, "the repair")


def test_check_repairs_either_copy_from_the_other(up):
    instance = up("--copies", 2)
    owner, other = plant(instance)
    for rank in (owner, other):
        assert corrupt(scratch(instance, rank), MARKER) == 1
        (finding,) = check(instance)["repaired"]
        assert (finding["path"], finding["rank"]) == ("folder/file", rank)
    assert check(instance)["repaired"] == []
    assert corrupt(instance.scratch, MARKER) == 2
    assert paths(check(instance, status=1)["damaged"]) == ["folder/file"]


def test_check_loads_a_corrupt_dataset_again(up, tmp_path):
    write(tmp_path / "file", DATA)
    instance = up("--dataset", tmp_path, "data", nodes=1)
    reader = instance.agent()
    assert reader(read, "data/file") == DATA
    assert corrupt(instance.scratch, MARKER) == 1
    assert paths(check(instance)["repaired"]) == ["data/file"]
    assert reader(read, "data/file") == DATA


def write_until_it_fails(path):
    """Returns the error, which comes by close at the latest, and the bytes that were kept."""

    def flood():
        with open(path, "wb", buffering=0) as file:
            for number in range(200):
                file.write(noise(CHUNK, seed=number))

    error, kept = error_of(flood), read(path)
    for number in range(len(kept) // CHUNK):
        assert kept[number * CHUNK : (number + 1) * CHUNK] == noise(CHUNK, seed=number)
    return error, len(kept)


def fill_and_free(instance):
    """Returns the bytes that one writer could store."""
    writer, other = instance.agent(0), instance.agent(1)
    files = writer(make_files, "kept", 10, 100_000)
    error, kept_bytes = writer(write_until_it_fails, "flood")
    assert error == "ENOSPC"
    assert other(contents, "kept") == files
    assert paths(check(instance, status=1)["damaged"]) == ["flood"]
    other(os.unlink, "flood")
    writer(write, "again", noise(kept_bytes // 2))
    assert other(read, "again") == noise(kept_bytes // 2)
    check(instance)
    return kept_bytes


@pytest.mark.parametrize("copies", [1, 2])
def test_a_full_pool_gives_enospc_and_deleting_frees_it(up, copies):
    instance = up("--copies", copies, "--capacity", f"{32 * copies}M")
    assert fill_and_free(instance) > 40 * CHUNK


@pytest.mark.needs_root
def test_a_full_disk_gives_enospc_and_deleting_frees_it(tmp_path, monkeypatch, request):
    run("mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", tmp_path)
    request.addfinalizer(lambda: run("umount", "--lazy", tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    instance = request.getfixturevalue("up")("--capacity", "1G")
    assert fill_and_free(instance) > 32 * CHUNK

    # Another program takes the very last of the disk.
    program = instance.agent()
    assert error_of(write, tmp_path / "other", bytes(48 * CHUNK)) == "ENOSPC"
    assert program(error_of, write, "more", noise(20 * CHUNK)) == "ENOSPC"
    program(os.unlink, "again")
    program(write, "more", noise(CHUNK))
    assert instance.agent(1)(read, "more") == noise(CHUNK)
