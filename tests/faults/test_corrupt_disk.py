"""A disk that returns other bytes than it took, on the reader's own node."""

import mmap
import os
import random
import tempfile

import pytest

from harness import wait_until
from harness.faults import corrupt
from harness.files import CHUNK, PAGE, error_of, map_file, noise, read, write
from harness.fronts import ACCESS_MODES

DATA = noise(50 * PAGE + 100)
PLACE = 20 * PAGE
MARKER = DATA[PLACE + 7 :][:32]


@pytest.fixture(autouse=True)
def scratch_on_a_disk(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/var/tmp")


def read_part(path, offset, length):
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), length, offset)


def read_mapped(path):
    return map_file(path, mmap.ACCESS_READ)[:]


def send(path):
    with open(path, "rb") as file, tempfile.TemporaryFile() as copy:
        while os.sendfile(copy.fileno(), file.fileno(), None, CHUNK):
            pass
        return os.pread(copy.fileno(), CHUNK, 0)


WAYS = [read, read_mapped, send]


def scratch(instance, rank):
    return instance.status()["nodes"][rank]["scratch"]


def test_no_way_of_reading_gives_the_nodes_own_corrupt_bytes(up):
    instance = up(nodes=1)
    program = instance.agent()
    program(write, "file", DATA)
    assert program(read, "file") == DATA
    assert corrupt(instance.scratch, MARKER) == 1
    assert [program(error_of, way, "file") for way in WAYS] == ["EIO"] * 3
    assert program(error_of, read_part, "file", PLACE + 100, 1) == "EIO"
    assert program(read_part, "file", PLACE + PAGE, CHUNK) == DATA[PLACE + PAGE :]
    assert instance.exec("cp", instance.mount / "file", instance.mount / "copy", status=1)


@pytest.mark.parametrize("way", WAYS)
def test_the_second_copy_stands_in_and_repairs(up, way):
    instance = up("--copies", 2)
    instance.agent()(write, "file", DATA)
    owner = instance.agent()(os.stat, "file").st_ino >> 48
    assert corrupt(f"{scratch(instance, owner)}/backing", MARKER) == 1
    assert instance.agent(owner)(way, "file") == DATA
    wait_until(lambda: corrupt(f"{scratch(instance, owner)}/backing", MARKER), "the repair")


@pytest.mark.parametrize("way", WAYS)
def test_a_corrupt_cached_block_is_fetched_again(instance, way):
    instance.agent()(write, "file", DATA)
    other = 1 - (instance.agent()(os.stat, "file").st_ino >> 48)
    reader = instance.agent(other)
    assert reader(read, "file") == DATA
    assert corrupt(scratch(instance, other), MARKER) == 1
    assert reader(way, "file") == DATA


@pytest.mark.parametrize("access", ACCESS_MODES[:2])
@pytest.mark.parametrize("way", WAYS)
def test_a_corrupt_dataset_is_loaded_again(up, tmp_path, way, access):
    write(tmp_path / "file", DATA)
    instance = up("--dataset", tmp_path, "data", nodes=1, access=access)
    wait_until(lambda: corrupt(instance.scratch, MARKER), "the background load")
    assert instance.agent()(way, "data/file") == DATA


def test_reads_of_any_shape_pass_between_writes_from_both_nodes(instance):
    def work(seed):
        chance, model = random.Random(seed), bytearray(read("file"))
        with open("file", "r+b", buffering=0) as file:
            for step in range(300):
                offset = chance.randrange(len(model))
                length = chance.choice([1, 100, PAGE, 200_000, 3 * CHUNK])
                if step % 8 == 0:
                    model[offset : offset + length % 300_000] = noise(length % 300_000, step)
                    os.pwrite(file.fileno(), noise(length % 300_000, step), offset)
                assert os.pread(file.fileno(), length, offset) == model[offset:][:length]
        return bytes(model)

    programs = [instance.agent(0), instance.agent(1)]
    programs[0](write, "file", noise(5 * CHUNK + 17))
    for seed in range(4):
        assert programs[seed % 2](work, seed) == programs[1 - seed % 2](read, "file")
