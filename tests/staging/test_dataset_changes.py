"""What a dataset makes of changes at its source."""

import os
import shutil

import pytest

from harness import wait_until
from harness.files import CHUNK, error_of, noise, read, write

SIZE = 24 * CHUNK
TOUCHES = {
    "chmod": lambda path: path.chmod(0o600),
    "chmod to the same": lambda path: path.chmod(0o644),
    "link": lambda path: os.link(path, f"{path}.snapshot"),
    "rename and back": lambda path: path.rename(f"{path}.away").rename(path),
}


@pytest.fixture
def huge(tmp_path):
    """A file that does not fit in the pool of `node`, so that every epoch reads the source."""
    (tmp_path / "source").mkdir()
    write(tmp_path / "source/huge", noise(SIZE))
    return tmp_path / "source/huge"


@pytest.fixture
def node(up, huge):
    return up("--capacity", "4M", "--dataset", huge.parent, "data").agent()


def read_chunks(first, end):
    with open("data/huge", "rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), CHUNK, n * CHUNK) for n in range(first, end))


def rewrite_unseen(path, chunk):
    """Changes one byte, and sets the mtime back."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(chunk * CHUNK)
        file.write(bytes([noise(SIZE)[chunk * CHUNK] ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_what_leaves_the_bytes_alone_spoils_no_epoch(node, huge):
    for number, touch in enumerate(TOUCHES.values()):
        end = 5 * (number + 1)
        assert node(read_chunks, 0, end) == noise(SIZE)[: end * CHUNK]
        touch(huge)
    assert node(read, "data/huge") == noise(SIZE)


@pytest.mark.parametrize("with_chmod", [False, True])
def test_a_rewrite_that_hides_its_time_is_found_in_a_later_epoch(node, huge, with_chmod):
    assert node(read, "data/huge") == noise(SIZE)
    for chunk in range(24):
        rewrite_unseen(huge, chunk)
    if with_chmod:
        huge.chmod(0o600)
    assert node(error_of, read, "data/huge") == "ESTALE"


def test_no_new_chunk_joins_one_that_has_been_rewritten(node, huge):
    assert node(read_chunks, 0, 1) == noise(CHUNK)
    rewrite_unseen(huge, 0)
    errors = [node(error_of, read_chunks, chunk, chunk + 1) for chunk in range(16, 24)]
    assert errors == ["ESTALE"] * 8


def test_a_file_that_is_away_for_a_moment_is_read_afterwards(node, huge):
    away = huge.with_name("away")
    assert node(read_chunks, 0, 1) == noise(CHUNK)
    huge.rename(away)
    assert node(error_of, read_chunks, 20, 21) == "ESTALE"
    away.rename(huge)
    assert node(read, "data/huge") == noise(SIZE)


@pytest.mark.parametrize("access", ["preload", pytest.param("fuse", marks=pytest.mark.needs_root)])
def test_a_name_that_was_missing_is_found_when_it_is_back(up, tmp_path, access):
    (tmp_path / "source/sub").mkdir(parents=True)
    instance = up("--dataset", tmp_path / "source", "data", access=access)
    nodes = [instance.agent(0), instance.agent(1)]
    for name, replaced in (("a", None), ("sub/b", "source/sub"), ("sub/c", "source")):
        for node in nodes * 3:
            assert node(error_of, read, f"data/{name}") == "ENOENT"
        if replaced:
            shutil.rmtree(tmp_path / replaced)
            (tmp_path / "source/sub").mkdir(parents=True)
        write(tmp_path / "source" / name, b"back")
        for node in nodes:
            wait_until(lambda: node(os.path.exists, f"data/{name}"), name)  # noqa: B023
            assert node(read, f"data/{name}") == b"back"


def look_often(paths):
    assert len({os.lstat(os.path.dirname(paths[0])).st_ino for _ in range(300)}) == 1
    calls = (os.stat, read, os.listdir)
    return {error_of(call, path) for _ in range(300) for path in paths for call in calls}


def test_a_folder_and_a_missing_name_are_answered_without_the_daemon(up, tmp_path):
    (tmp_path / "source/lib").mkdir(parents=True)
    write(tmp_path / "source/lib/libm", b"here")
    instance = up("--dataset", tmp_path / "source", "data")
    node = instance.agent(1)
    paths = [f"{instance.mount_on(1)}/data/lib/{name}" for name in ("lib", "tls/x86_64/libm")]
    assert node(look_often, paths) == {"ENOENT"}
    operations = instance.status()["nodes"][1]["activity"]["operations"]
    assert 0 < sum(kind["count"] for kind in operations.values()) < 100
    assert node(read, "data/lib/libm") == b"here"
    assert node(error_of, write, paths[0], b"") == "EROFS"
