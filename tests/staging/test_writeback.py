"""What a destination shows when writers are killed, copies fail, or jobs share it."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from harness import clean_environment, run, wait_until
from harness.commands import small_tmpfs
from harness.faults import corrupt, daemon_log, daemon_pid, private_bytes
from harness.files import CHUNK, error_of, names, noise, read, write
from harness.fronts import NEEDS_FUSE
from harness.trees import contents, lose_node, make_files

FRONTS = ["preload", pytest.param("fuse", marks=NEEDS_FUSE)]
WAITING = ".mayfly-incomplete"
REWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def start_writing(node, path, data, flags=REWRITE):
    file = node(os.open, path, flags)
    if data:
        node(os.write, file, data)
    return file


def save(directory, step, files=("model", "optimizer")):
    os.makedirs(directory, exist_ok=True)
    for name in files:
        write(f"{directory}/{name}", f"{name} {step}".encode())


def saved(step, files=("model", "optimizer")):
    return {name: f"{name} {step}".encode() for name in files}


def cpu_ticks(pid):
    return sum(map(int, read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:13]))


@pytest.fixture
def small_disk(tmp_path):
    with small_tmpfs(tmp_path / "disk", "4m") as disk:
        yield disk


@pytest.mark.parametrize("written", [b"", b"half"])
@pytest.mark.parametrize("access", FRONTS)
def test_a_killed_save_goes_beside_the_whole_one(up, tmp_path, access, written):
    instance = up("--drain", ".", tmp_path, access=access)
    node, other = instance.agent(0), instance.agent(1)
    node(write, "last.pt", b"the good one")
    instance.drain()
    start_writing(node, "last.pt", written)
    node.kill()
    other(write, "later.pt", b"later")
    assert "unfinished: last.pt: its writer was killed" in instance.drain().stderr
    expected = {"last.pt": b"the good one", "last.pt.unfinished": written, "later.pt": b"later"}
    assert contents(tmp_path) == expected
    (status,) = instance.status()["nodes"][0]["staging"]["drains"]
    assert [file["path"] for file in status["unfinished"]] == ["last.pt"]

    other(write, "last.pt", b"the next one")
    assert instance.drain().stderr == ""
    assert contents(tmp_path) == {"last.pt": b"the next one", "later.pt": b"later"}


@pytest.mark.parametrize("access", FRONTS)
def test_a_killed_save_spares_what_an_earlier_job_has_left(up, tmp_path, access):
    save(tmp_path / "last", 1)
    write(tmp_path / "train.log", b"one\n")
    instance = up("--stage-in", tmp_path, ".", "--stage-out", ".", tmp_path, access=access)
    node = instance.agent(1)
    start_writing(node, "train.log", b"two\n", os.O_WRONLY | os.O_APPEND)
    node(os.remove, "last/optimizer")
    node(save, "last", 2, ["model"])
    start_writing(node, "last/optimizer", b"opt")
    start_writing(node, "new", b"part")
    assert "last/model: it was saved together with an unfinished file" in instance.down().stderr
    aside = {"model.unfinished": b"model 2", "optimizer.unfinished": b"opt"}
    assert contents(tmp_path / "last") == saved(1) | aside
    assert (read(tmp_path / "train.log"), read(tmp_path / "new")) == (b"one\ntwo\n", b"part")


@pytest.mark.parametrize("access", FRONTS)
def test_only_the_writers_own_death_makes_a_file_unfinished(up, tmp_path, access):
    files = ["exits", "forks", "redirected", "closes"]
    save(tmp_path, 1, files)
    instance = up("--stage-out", ".", tmp_path, access=access)
    leaver, parent = instance.agent(), instance.agent()
    start_writing(leaver, "exits", b"new")
    leaver.exit()

    def outlive_a_killed_child():
        with open("forks", "wb", buffering=0) as file:
            file.write(b"new")
            if (child := os.fork()) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            os.waitpid(child, 0)

    parent(outlive_a_killed_child)
    parent(write, "closes", b"new")
    instance.shell("printf new >redirected; kill -KILL $$", status=None)
    assert "unfinished" not in instance.down().stderr
    assert contents(tmp_path) == dict.fromkeys(files, b"new")


def test_a_file_that_was_open_on_a_lost_node_spares_the_whole_one(up, tmp_path):
    save(tmp_path, 1, ["open"])
    (tmp_path / "done").mkdir()
    write(tmp_path / "done/closed", b"old")
    instance = up("--copies", 2, "--deadline", "2s", nodes=3)
    node = instance.agent(2)
    node(os.mkdir, "done")
    node(write, "done/closed", noise(2 * CHUNK))
    start_writing(node, "open", b"half")
    reader = instance.agent(0)
    wait_until(lambda: reader(read, "open") == b"half", "the commit behind the writer")
    node(os.fsync, start_writing(node, "later", b"x"))
    instance.mayfly("check")
    lose_node(instance, 2)
    instance.mayfly("stage-out", ".", tmp_path)
    assert read(tmp_path / "done/closed") == noise(2 * CHUNK)
    assert (read(tmp_path / "open"), read(tmp_path / "open.unfinished")) == (b"open 1", b"half")


def test_a_failed_write_replaces_nothing_and_holds_nothing_back(up, tmp_path):
    instance = up("--capacity", "8M", "--drain", ".", tmp_path)
    node = instance.agent(1)
    node(write, "last.pt", b"the good one")
    instance.drain()
    assert node(error_of, write, "last.pt", bytes(40 * CHUNK)) == "ENOSPC"
    assert "last.pt: a write to it failed" in instance.drain().stderr
    assert read(tmp_path / "last.pt") == b"the good one"
    node(os.rename, "last.pt", "spoilt")
    node(os.remove, "spoilt")
    node(save, "next", 2)
    instance.drain()
    assert contents(tmp_path / "next") == saved(2)


def test_files_that_are_rewritten_in_place_go_together(up, tmp_path):
    instance = up("--drain", ".", tmp_path)
    first, second = instance.agent(0), instance.agent(1)
    first(save, "last", 1)
    instance.drain()
    file = start_writing(second, "last/optimizer", b"optim")
    first(save, "last", 2, ["model"])
    wait_until(lambda: b"model 2" in contents(tmp_path).values(), "the draft of the model")
    # The next draft shows that an attempt has come and gone without publishing the first.
    first(write, "later", b"later")
    wait_until(lambda: b"later" in contents(tmp_path).values(), "the next draft")
    assert contents(tmp_path / "last") == saved(1) and not (tmp_path / "later").exists()
    second(os.write, file, b"izer 2")
    second(os.close, file)
    instance.drain()
    assert contents(tmp_path / "last") == saved(2) and names(tmp_path) == ["last", "later"]


@pytest.mark.parametrize("access", FRONTS)
def test_open_logs_arrive_as_they_grow(up, tmp_path, access):
    instance = up("--drain", ".", tmp_path, access=access)
    node, head = instance.agent(1), noise(CHUNK)
    appended = start_writing(node, "appended", head, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    synced = start_writing(node, "synced", b"one\n")
    start_writing(node, "checkpoint", b"half")
    node(os.fsync, synced)
    instance.drain()
    assert contents(tmp_path) == {"appended": head, "synced": b"one\n"}
    with open(tmp_path / "appended", "rb") as follower:
        node(os.write, appended, b"two\n")
        node(os.write, synced, b"two\n")
        wait_until(lambda: read(tmp_path / "synced") == b"one\ntwo\n", "the synced log", 30)
        wait_until(lambda: read(tmp_path / "appended") != head, "the appended log", 30)
        instance.drain()
        assert follower.read() == head + b"two\n"


def test_a_swapped_directory_keeps_other_peoples_files_and_drops_the_jobs(up, tmp_path):
    instance = up("--drain", ".", tmp_path)
    node = instance.agent(1)
    node(save, "last", 1, ["model", "step-1"])
    instance.drain()
    save(tmp_path / "last/theirs", 0, ["notes"])
    node(save, "tmp", 2, ["model", "step-2"])
    instance.shell("mv last old; mv tmp last; rm -r old")
    instance.drain()
    assert names(tmp_path) == ["last"]
    assert contents(tmp_path / "last") == saved(2, ["model", "step-2"]) | {
        "theirs/notes": b"notes 0"
    }


def test_a_file_and_a_directory_can_take_each_others_names(up, tmp_path):
    instance = up("--drain", ".", tmp_path, "--drain-deletes")
    instance.shell("mkdir a; echo 1 >a/f; echo 2 >b")
    instance.drain()
    instance.shell("rm -r a b; mkdir b; echo 3 >b/f; echo 4 >a")
    instance.drain()
    assert contents(tmp_path) == {"a": b"4\n", "b/f": b"3\n"}


def test_two_jobs_in_one_directory_keep_their_own_bytes(up, tmp_path):
    jobs = [up("--drain", ".", tmp_path, "--drain-deletes", nodes=1) for _ in range(2)]
    steps = ["mkdir dir; echo {0} | tee tmp doomed >dir/f", "mv tmp file{0}; mv dir dir{0}"]
    for step in steps:
        for number, job in enumerate(jobs):
            job.shell(step.format(number))
            job.drain()
    jobs[0].shell("rm doomed")
    jobs[0].drain()
    zero, one = b"0\n", b"1\n"
    expected = {"file0": zero, "dir0/f": zero, "file1": one, "dir1/f": one, "doomed": one}
    assert contents(tmp_path) == expected


def test_a_link_to_a_directory_is_replaced_only_by_a_link(instance, tmp_path):
    (tmp_path / "step-1").mkdir()
    for name in ("latest", "best"):
        (tmp_path / name).symlink_to("step-1")
    instance.shell("mkdir step-2; ln -s step-2 latest; echo 1 >best")
    refusal = instance.mayfly("stage-out", ".", tmp_path, status=1).stderr
    assert "best: the destination has a link to a folder" in refusal
    assert [os.readlink(tmp_path / name) for name in ("latest", "best")] == ["step-2", "step-1"]


def test_the_drafts_of_dead_jobs_are_cleared_and_those_of_living_ones_are_not(up, tmp_path):
    def hidden():
        return {name for name in names(tmp_path) if name.endswith(".part")}

    def hold_a_drain(directory):
        instance = up("--drain", ".", tmp_path, nodes=1)
        node, before = instance.agent(), hidden()
        node(save, directory, 1)
        instance.drain()
        file = start_writing(node, f"{directory}/optimizer", b"")
        node(save, directory, 2, ["model"])
        wait_until(lambda: hidden() - before, "a draft")
        return instance, node, file, hidden() - before

    living, node, file, kept = hold_a_drain("living")
    dead, *_ = hold_a_drain("dead")
    dead.down("--discard")
    old = tmp_path / "dead/.mayfly-0123456789abcdef.part"
    write(old, b"from an older release")
    os.utime(old, (0, 0))
    later = up(nodes=1)
    later.shell("mkdir dead")
    later.mayfly("stage-out", ".", tmp_path)
    assert hidden() == kept and contents(tmp_path / "dead") == saved(1)
    node(os.close, file)
    living.drain()
    assert read(tmp_path / "living/model") == b"model 2"


@pytest.mark.needs_root
@pytest.mark.parametrize("verb", ["drain", "stage-out"])
def test_a_full_destination_is_waited_for(small_disk, up, mayfly, verb):
    save(small_disk, 1)
    instance = up(*["--drain", ".", small_disk] * (verb == "drain"))
    node = instance.agent()
    node(write, "optimizer", noise(6 * CHUNK))
    node(save, ".", 2, ["model"])
    words = ["--wait"] if verb == "drain" else [".", small_disk]
    command = [mayfly, verb, "--name", instance.name, *words]
    with subprocess.Popen(command, env=clean_environment()) as copy:
        wait_until(lambda: b"No space left" in read(daemon_log(instance)), "a failed copy")
        assert {name: read(small_disk / name) for name in saved(1)} == saved(1)
        run("mount", "-o", "remount,size=16m", small_disk)
    assert copy.returncode == 0
    assert contents(small_disk) == {"model": b"model 2", "optimizer": noise(6 * CHUNK)}


def test_a_directory_that_cannot_be_written_matters_only_to_what_changes_in_it(
    up, ordinary_mayfly, public_path
):
    out = public_path / "out"
    instance = up(mayfly=ordinary_mayfly)
    instance.shell("mkdir locked; echo 1 | tee first >locked/second")
    instance.mayfly("stage-out", ".", out)
    (out / "locked").chmod(0o555)
    instance.shell("echo 2 >first")
    instance.mayfly("stage-out", ".", out)
    (out / "locked").chmod(0o555)
    instance.shell("echo 3 >first; echo 3 >locked/second")
    refusal = instance.mayfly("stage-out", ".", out, status=1).stderr
    assert "locked/second: Permission denied" in refusal
    assert contents(out) == {"first": b"2\n", "locked/second": b"1\n", f"{WAITING}/first": b"3\n"}
    (out / "locked").chmod(0o755)


def test_a_file_that_never_rests_keeps_no_checkpoint_back(up, tmp_path):
    instance = up("--drain", ".", tmp_path)

    def beat():
        while not os.path.exists("stop"):
            write("status.tmp", json.dumps(time.time()).encode())
            os.rename("status.tmp", "status")
            time.sleep(0.02)

    beating, node = instance.agent(0).start(beat), instance.agent(1)
    wait_until(lambda: node(os.path.exists, "status"), "the first beat")
    node(write, "model", noise(20 * CHUNK))
    wait_until((tmp_path / "model").exists, "the checkpoint", 60)
    node(write, "stop")
    beating.result()


def test_a_restart_forgets_no_rename_or_deletion(up, tmp_path):
    instance = up("--drain", ".", tmp_path, "--drain-deletes")
    instance.agent()(save, "1", 1)
    instance.agent()(save, "tmp", 2)
    instance.drain()
    for rank in (0, 1):
        os.kill(daemon_pid(instance, rank), signal.SIGKILL)
    instance.shell("mv tmp 2; rm -r 1")
    instance.drain()
    assert names(tmp_path) == ["2"] and contents(tmp_path / "2") == saved(2)


def test_a_tree_larger_than_the_ledgers_memory(up, tmp_path):
    instance = up("--memory", "16M", "--drain", "out", tmp_path, "--drain-deletes")
    node, keeper = instance.agent(1), daemon_pid(instance, 0)
    files = node(make_files, "out/tmp", 1200, 1, directories=20)
    instance.drain()
    node(os.rename, "out/tmp", "out/done")
    node(shutil.rmtree, "out/done/0")
    instance.drain()
    assert names(tmp_path) == ["done"]
    assert contents(tmp_path / "done") == {n: it for n, it in files.items() if n[:2] != "0/"}
    assert private_bytes(keeper) < 48 << 20

    def is_idle():
        before = cpu_ticks(keeper)
        time.sleep(2)
        return cpu_ticks(keeper) == before

    wait_until(is_idle, "the drain to rest", 30)


def test_in_s3_nothing_shows_until_all_has_arrived(relayed, relay, up):
    instance = up("--drain", ".", relayed.url, env=relayed.environment)
    node = instance.agent(1)
    node(save, "last", 1)
    instance.drain()
    relay.refuse = lambda request: request.method == "PUT" and "optimizer" in request.target
    relay.requests.clear()
    node(write, "last/optimizer", noise(9 * CHUNK))
    node(save, "last", 2, ["model"])
    node(write, "last/_SUCCESS")
    wait_until(lambda: sum(map(relay.refuse, relay.requests)) > 3, "refused uploads")
    assert [relayed.get(f"last/{name}") for name in ("model", "_SUCCESS")] == [b"model 1", None]
    relay.refuse = lambda request: False
    instance.drain()
    named = [it.target.split("?")[0] for it in relay.requests if it.method in ("PUT", "POST")]
    assert [path.split("/")[-1] for path in named if "/last/" in path][-3:] == [
        "optimizer",
        "model",
        "_SUCCESS",
    ]
    assert relayed.keys() == ["last/_SUCCESS", "last/model", "last/optimizer"]


def test_in_s3_the_salvage_waits_beside_the_old_state(bucket, up):
    instance = up(nodes=1)
    files = {"small": b"new", "large": noise(9 * CHUNK), "rotten": noise(100_000, seed=1)}
    for name, data in files.items():
        bucket.put(name, b"old")
        instance.agent()(write, name, data)
    assert corrupt(instance.scratch, files["rotten"][50_000:50_032]) == 1
    refusal = instance.mayfly("stage-out", ".", bucket.url, env=bucket.environment, status=1)
    assert f"{bucket.url}/{WAITING}" in refusal.stderr
    assert [bucket.get(name) for name in files] == [b"old"] * 3
    assert [bucket.get(f"{WAITING}/{name}") for name in files] == [b"new", files["large"], None]
    instance.agent()(write, "rotten", b"again")
    instance.mayfly("stage-out", ".", bucket.url, env=bucket.environment)
    assert [bucket.get(name) for name in files] == [b"new", files["large"], b"again"]
    assert bucket.keys() == sorted(files)
