"""`--drain`: files leave while the job runs."""

import os
import shutil
import signal

import pytest

from harness import wait_until
from harness.files import CHUNK, names, noise, read, write
from harness.trees import contents, make_files


@pytest.fixture
def draining(up, tmp_path):
    """Starts an instance that drains `ckpt` to `tmp_path`, and an agent in `ckpt` on node 1."""

    def start(*options):
        instance = up("--drain", "ckpt", tmp_path, *options)
        node = instance.agent(1)
        node(os.mkdir, "ckpt")
        node(os.chdir, "ckpt")
        return instance, node

    return start


def test_a_file_leaves_once_its_last_writer_has_closed_it(draining, tmp_path):
    instance, node = draining()
    other = instance.agent(0)
    first = node(os.open, "model", os.O_WRONLY | os.O_CREAT)
    second = other(os.open, "ckpt/model", os.O_WRONLY)
    node(os.write, first, b"half")
    node(os.close, first)
    node(write, "done", noise(9 * CHUNK))
    wait_until((tmp_path / "done").exists, "the closed file to leave unasked")
    instance.drain()
    assert names(tmp_path) == ["done"]

    other(os.pwrite, second, b" and half", 4)
    other(os.close, second)
    instance.drain()
    assert contents(tmp_path) == {"done": noise(9 * CHUNK), "model": b"half and half"}


def test_renames_are_followed_without_a_second_copy(draining, tmp_path):
    instance, node = draining()
    files = node(make_files, "tmp", 6, 1000, directories=2)
    node(write, "model.tmp", b"new")
    node(write, "model", b"old")
    instance.drain()
    before = [(tmp_path / name).stat().st_ino for name in ("tmp/0/0", "model.tmp", "model")]

    node(write, "tmp/last", b"last")
    node(os.rename, "tmp", "step-1")
    node(os.mkdir, "tmp")
    node(os.rename, "model", "model.bak")
    node(os.rename, "model.tmp", "model")
    instance.drain()
    assert names(tmp_path) == ["model", "model.bak", "step-1", "tmp"]
    assert contents(tmp_path / "step-1") == files | {"last": b"last"}
    assert names(tmp_path / "tmp") == []
    after = [(tmp_path / name).stat().st_ino for name in ("step-1/0/0", "model", "model.bak")]
    assert after == before


def test_swapped_names_and_a_replaced_directory_end_up_right(draining, tmp_path):
    instance, _ = draining()
    instance.shell("cd ckpt; mkdir latest tmp; for n in a b latest/w tmp/w; do echo $n >$n; done")
    instance.drain()
    instance.shell("cd ckpt; mv a c; mv b a; mv c b; rm -r latest; mv tmp latest")
    instance.drain()
    assert contents(tmp_path) == {"a": b"b\n", "b": b"a\n", "latest/w": b"tmp/w\n"}
    assert names(tmp_path) == ["a", "b", "latest"]


def test_a_directory_published_by_rename_appears_whole(draining, tmp_path):
    _, node = draining()
    files = node(make_files, "../tmp", 40, CHUNK // 2)
    node(os.rename, "../tmp", "step-1")
    wait_until((tmp_path / "step-1").exists, "the checkpoint to leave")
    assert len(names(tmp_path / "step-1/0")) == 40
    assert contents(tmp_path / "step-1") == files


@pytest.mark.parametrize("deletes", [False, True])
def test_deletions_are_followed_only_on_request(draining, tmp_path, deletes):
    write(tmp_path / "theirs", b"kept")
    instance, node = draining(*["--drain-deletes"] * deletes)
    node(make_files, "step-1", 3, 10)
    instance.drain()
    node(make_files, "step-2", 3, 10)
    node(shutil.rmtree, "step-1")
    instance.drain()
    assert names(tmp_path) == ["step-1"] * (not deletes) + ["step-2", "theirs"]


def test_the_end_takes_unclosed_files_and_the_last_rename_too(draining, tmp_path):
    instance, node = draining()
    log = node(os.open, "log", os.O_WRONLY | os.O_CREAT)
    node(os.write, log, b"still open")
    node(os.fsync, log)
    node(write, "tmp", b"model")
    instance.drain()
    node(os.rename, "tmp", "model")
    instance.down()
    assert contents(tmp_path) == {"log": b"still open", "model": b"model"}


def test_a_failure_is_reported_and_tried_again(draining, tmp_path):
    instance, node = draining()
    (tmp_path / "model/in the way").mkdir(parents=True)
    node(write, "model", b"weights")
    assert "ckpt/model" in instance.drain(status=1).stderr
    shutil.rmtree(tmp_path / "model")
    instance.drain()
    assert contents(tmp_path) == {"model": b"weights"}


def test_a_failure_at_the_end_names_the_drain_and_keeps_the_data(draining, tmp_path):
    instance, node = draining()
    (tmp_path / "model/in the way").mkdir(parents=True)
    node(write, "model", b"weights")
    assert f"drain ckpt -> {tmp_path} failed" in instance.down(status=1).stderr
    shutil.rmtree(tmp_path / "model")
    instance.down()
    assert contents(tmp_path) == {"model": b"weights"}


def test_a_drain_outlives_its_daemon(draining, tmp_path):
    instance, node = draining()
    node(write, "before", b"1")
    instance.drain()
    os.kill(instance.status()["nodes"][0]["pid"], signal.SIGKILL)
    node(write, "after", b"2")
    wait_until((tmp_path / "after").exists, "the restarted daemon to drain")
    assert read(tmp_path / "before") == b"1"


def test_one_file_can_be_drained(up, tmp_path):
    instance = up("--drain", "model", tmp_path / "saved")
    for version in (b"1", b"22"):
        instance.agent()(write, "model", version)
        instance.drain()
        assert contents(tmp_path) == {"saved": version}
