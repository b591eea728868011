"""Only evidence ends a job's data: kills, cleared dirs, kept results, `list` and `rescue`."""

import json
import os
import random
import re
import secrets
import shlex
import signal
import time
from pathlib import Path

import pytest

from harness import ORDINARY_UID, as_ordinary_user, run, undocumented, wait_until
from harness.commands import small_tmpfs
from harness.faults import kill_all
from harness.ports import free_ports
from harness.s3 import Minio
from harness.sandbox import OWN_FAILURE, script, waiting_script

WEIGHTS = random.Random(1).randbytes(9 << 20)
SAVE = ["--stage-out", "ckpt", "out"]


def listed(box, *options):
    return json.loads(box("list", "--json", *options).stdout)["instances"]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def kill_keeper(box, name):
    kill_all([parent_of(box.status(name)["nodes"][0]["pid"])])


def write_checkpoint(box, name, weights=WEIGHTS):
    (box.work / "weights").write_bytes(weights)
    write = 'mkdir "$MAYFLY_MOUNT/ckpt"; cp weights "$MAYFLY_MOUNT/ckpt/"'
    many = 'for n in $(seq 20); do echo $n > "$MAYFLY_MOUNT/ckpt/$n"; done'
    box("exec", "--name", name, *script(f"{write}; {many}"))


def crash(box, name, *options, weights=WEIGHTS, env=None):
    """An instance that writes a checkpoint, and whose processes are then all killed."""
    box("up", "--name", name, "--access", "preload", *options, env=env)
    write_checkpoint(box, name, weights)
    kill_all(box.processes())


def assert_whole(directory, weights=WEIGHTS):
    found = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert found == {str(n): b"%d\n" % n for n in range(1, 21)} | {"weights": weights}


def test_results_on_several_devices_are_kept_and_go_together(box):
    first, second = (box.temporary / name for name in ("first", "second"))
    scratch = ["--scratch", first, "--scratch", second]
    crash(box, "job", *scratch, "--nodes", 2, *SAVE)
    box("run", "--scratch", second, "--", "true")
    assert listed(box)[0]["bytes"] > len(WEIGHTS) and list(second.rglob("backing/*"))
    box("rescue", "job")
    assert_whole(box.work / "out")
    assert list(first.iterdir()) == list(second.iterdir()) == []

    # The first disk is wiped, as a tmpfs is by a reboot.
    crash(box, "wiped", *scratch, *SAVE)
    for wiped in (first, box.runtime):
        run("find", wiped, "-mindepth", 1, "-delete")
    box("run", *scratch, "--", "true")
    assert list(second.iterdir()) == []
    run("find", box.temporary, "-mindepth", 1, "-delete")


def test_a_job_goes_on_without_its_keeper(box):
    box("up", "--nodes", 2, *SAVE)
    kill_keeper(box, "default")
    box("run", "--", "true")
    write_checkpoint(box, "default")
    assert [(it["name"], it["state"]) for it in listed(box)] == [("default", "running")]
    box("down")
    assert_whole(box.work / "out")
    assert box.leftovers() == []


@pytest.mark.parametrize("victims", ["keeper", "keeper and daemons"])
def test_run_stages_out_after_a_kill(box, victims):
    farewell = waiting_script("trap 'exit 0' USR1")
    process = box.start("run", "--name", "job", "--nodes", 2, "--deadline=2s", *SAVE, *farewell)
    process.stdout.readline()
    daemons = [node["pid"] for node in box.status("job")["nodes"]]
    kill_all([parent_of(daemons[0]), *(daemons if "daemons" in victims else [])])
    process.send_signal(signal.SIGUSR1)
    assert process.wait(60) == 0, process.stderr.read()
    assert (box.work / "out/last").read_text() == "saved\n"


def test_daemons_that_nobody_could_end_stop_and_keep_their_data(box):
    process = box.start("run", "--name", "job", *SAVE, *waiting_script())
    process.stdout.readline()
    kill_keeper(box, "job")
    process.kill()
    wait_until(lambda: not box.processes(), "the daemon to stop")
    box("rescue", "job")
    assert (box.work / "out/last").read_text() == "saved\n"


def test_down_stages_out_what_a_killed_instance_has_left(box):
    crash(box, "job", "--nodes", 3, "--keep-for", 0, *SAVE)
    box("down", "--name", "job")
    assert_whole(box.work / "out")


def test_down_also_ends_results_that_have_been_set_aside(box):
    for name in ("wanted", "unwanted"):
        crash(box, name, "--stage-out", "ckpt", name)
    assert len(listed(box)) == 2
    box("down", "--name", "wanted")
    box("down", "--name", "unwanted", "--discard")
    assert_whole(box.work / "wanted")
    assert not (box.work / "unwanted").exists()


def test_a_share_that_has_lost_its_journal_is_no_success(box):
    crash(box, "job", "--nodes", 2, *SAVE)
    run("sh", "-c", f"rm {box.temporary}/*+node1/journal*")
    assert "journal" in box("rescue", "job", status=1).stderr
    assert listed(box)[0]["ranks"] == [0, 1]
    box("rescue", "job", "--discard")


def test_a_job_goes_on_after_its_runtime_directory_is_cleared(box):
    # One process is there from before, and others start once the directory is back.
    job = f"""
        cd "$MAYFLY_MOUNT"; mkdir ckpt; exec 3> ckpt/old; echo 1 >&3
        rm -rf {box.runtime}/*
        until [ -e {box.runtime}/*/instance.json ]; do LD_PRELOAD= sleep 0.05; done
        echo 2 >&3; cp ckpt/old ckpt/new; rm -rf {box.runtime}/*"""
    box("run", "--nodes", 2, "--access", "preload", *SAVE, *script(job))
    assert [path.read_text() for path in (box.work / "out").iterdir()] == ["1\n2\n"] * 2


def test_a_job_whose_scratch_is_cleared_too_is_no_success(box):
    job = f'echo 1 > "$MAYFLY_MOUNT/ckpt"; rm -rf {box.runtime}/* {box.temporary}/*+node0'
    gone = f"{job}; while grep -qs . /proc/$DAEMON/cmdline; do sleep 0.1; done"
    pid = f"""DAEMON=$({box.words[-1]} status --json | sed -n 's/.*"pid": \\(.*\\),/\\1/p')"""
    options = ["--name", "job", "--access", "preload", "--deadline", "2s", *SAVE]
    box("run", *options, *script(f"{pid}; {gone}"), status=OWN_FAILURE)
    box("down", "--name", "job", "--discard")


def test_kept_results_outlive_a_reboot_and_a_new_instance_of_their_name(box):
    scratch = box.temporary / "nvme"
    run(*as_ordinary_user(), "mkdir", scratch)
    crash(box, "job", "--nodes", 3, "--scratch", scratch, "--drain", "ckpt", "out")
    run("sh", "-c", f"rm -rf {box.runtime}/* {box.temporary}/*+mount {box.work}/out")
    box("run", "--name", "job", "--nodes", 3, "--scratch", scratch, "--", "true")

    (kept,) = listed(box)
    assert (kept["name"], kept["state"], kept["ranks"]) == ("job", "kept", [0, 1, 2])
    assert kept["bytes"] > len(WEIGHTS) and kept["destinations"] == [f"{box.work}/out"]
    assert 86000 < kept["expires_unix_seconds"] - time.time() <= 86400
    assert undocumented(kept, "rescue.md") == set()
    assert re.search(r"\njob +\w+ +- +kept +3/3 .* in 2\d h", box("list").stdout)
    assert box.processes() == []
    assert "mayfly rescue" in box("status", "--name", "job", status=1).stderr

    box(*shlex.split(kept["rescue"])[1:])
    assert_whole(box.work / "out")
    assert listed(box) == []
    scratch.rmdir()


def test_a_rescue_that_fails_keeps_everything_and_can_go_elsewhere(box):
    crash(box, "job", *SAVE, "--stage-out", "ckpt/weights", "one")
    (box.work / "out").write_text("in the way")
    assert "out" in box("rescue", "job", status=1).stderr
    assert "no results of jbo" in box("rescue", "jbo", status=1).stderr
    assert "stays kept" in box("rescue", "job", "--stage-out", "ckpt/1", "first").stderr
    assert (box.work / "first").read_text() == "1\n"
    box("rescue", "job", "--to", "elsewhere")
    assert_whole(box.work / "elsewhere")


def test_a_rescue_replaces_no_newer_checkpoint_unless_it_is_told_to(box):
    crash(box, "job", *SAVE)
    time.sleep(0.2)
    box("run", *SAVE, *script('mkdir "$MAYFLY_MOUNT/ckpt"; echo later > "$MAYFLY_MOUNT/ckpt/7"'))
    assert "out/7 is newer" in box("rescue", "job", status=1).stderr
    assert os.listdir(box.work / "out") == ["7"]
    box("rescue", "job", "--overwrite")
    assert_whole(box.work / "out")


def test_a_running_job_is_not_rescued_until_its_stage_out_has_failed(box):
    box("up", "--stage-out", "cpkt", "out")
    write_checkpoint(box, "default")
    for words in ([], ["--discard"]):
        assert "running" in box("rescue", "default", *words, status=1).stderr
    assert "such as ckpt/" in box("down", status=1).stderr
    box("rescue", "default", *SAVE)
    assert_whole(box.work / "out")


@pytest.mark.parametrize(("copies", "lost"), [(1, 1), (2, 0), (2, 2)])
def test_a_rescue_without_a_node(box, copies, lost):
    crash(box, "job", "--nodes", 3, "--copies", copies, "--deadline", "2s", *SAVE)
    run("rm", "-r", *box.temporary.glob(f"*+node{lost}"))
    if copies == 2:
        box("rescue", "job")
        assert_whole(box.work / "out")
    else:
        assert "nodes [1] is not here" in box("rescue", "job", status=1).stderr
        assert "missing" in box("rescue", "job", "--partial", status=1).stderr
        assert listed(box)[0]["ranks"] == [0, 2]
        box("rescue", "job", "--discard")


def test_kept_results_expire(box):
    crash(box, "none", "--keep-for", "0s", *SAVE)
    crash(box, "brief", "--keep-for", "3s", *SAVE)
    assert [it["name"] for it in listed(box)] == ["brief"]
    wait_until(lambda: "brief have expired" in box("list").stderr, "the expiry")
    assert box.leftovers() == []


@pytest.mark.parametrize("change", [{"version": 2}, {"scratch_version": 0}, {"outputs": 7}])
def test_what_this_release_cannot_open_is_refused_and_never_expires(box, change):
    crash(box, "job", "--keep-for", 0, *SAVE)
    (path,) = box.temporary.glob("*/description.json")
    original = path.read_text()
    path.write_text(json.dumps(json.loads(original) | change))
    box("run", "--name", "job", "--", "true")
    assert [(it["name"], it["state"]) for it in listed(box)] == [("job", "unreadable")]
    reason = "damaged" if "outputs" in change else "rescue it with that release"
    assert reason in box("rescue", "job", status=1).stderr
    if "version" in change:
        box("rescue", "job", "--discard")
    else:
        next(box.temporary.glob("*/description.json")).write_text(original)
        box("rescue", "job")
        assert_whole(box.work / "out")


@pytest.fixture
def small_disk(box):
    with small_tmpfs(box.work / "disk", "64m") as disk:
        yield disk


@pytest.mark.needs_root
@pytest.mark.parametrize("need", ["writes", "stage-in"])
def test_the_oldest_results_give_way_only_when_a_job_needs_the_space(box, small_disk, need):
    scratch = ["--scratch", small_disk]
    for name in ("old", "new"):
        crash(box, name, *scratch, *SAVE, weights=WEIGHTS * 2)
    fill = 'head -c {}M /dev/urandom > "$MAYFLY_MOUNT/a"; sync "$MAYFLY_MOUNT/a"'
    box("run", *scratch, *script(fill.format(8)))
    assert [it["name"] for it in listed(box)] == ["old", "new"]
    (box.work / "input").write_bytes(WEIGHTS * 3)
    stage_in = ["--stage-in", "input", "a", "--", "true"]
    box("run", *scratch, *(script(fill.format(30)) if need == "writes" else stage_in))
    assert [it["name"] for it in listed(box)] == ["new"]
    box("rescue", "new")
    assert_whole(box.work / "out", WEIGHTS * 2)


@pytest.mark.needs_root
def test_root_lists_everyones(box, mayfly):
    crash(box, "dead", *SAVE)
    box("up", "--name", "alive")
    seen = json.loads(run(mayfly, "list", "--json", env=box.env).stdout)["instances"]
    found = [(it["name"], it["state"]) for it in seen if it["user"] == "nobody"]
    assert {("dead", "kept"), ("alive", "running")} <= set(found)
    stranger = run(*as_ordinary_user(4242), box.words[-1], "list", env=box.env)
    assert stranger.stdout == "no instances and no kept results\n"
    box("down", "--name", "alive")
    box("rescue", "dead", "--discard")


def test_no_s3_key_is_kept_and_the_endpoint_is(box, tmp_path):
    minio = Minio(tmp_path)
    try:
        minio.request("PUT", "runs")
        keys = {"AWS_ACCESS_KEY_ID": minio.key_id, "AWS_SECRET_ACCESS_KEY": minio.secret}
        endpoint = f"http://127.0.0.1:{minio.port}"
        env = keys | {"AWS_ENDPOINT_URL": endpoint}
        crash(box, "job", "--drain", "ckpt", "s3://runs/a", env=env)
        (kept,) = listed(box)
        run("grep", "-R", minio.secret, box.runtime, box.temporary, status=1)
        description = json.loads(Path(kept["scratch"][0], "description.json").read_text())
        assert ["AWS_ENDPOINT_URL", endpoint] in description["s3_settings"]
        box("rescue", "job", "--to", "s3://runs/b", env=env)
        assert minio.request("GET", "runs/b/weights").stdout == WEIGHTS
    finally:
        minio.close()


def test_daemon_keeps_its_data_after_sigterm_and_each_machine_rescues_its_own(box):
    run(*as_ordinary_user(), "sh", "-c", f"umask 077; echo {secrets.token_hex(16)} > {box.work}/s")
    peers = ",".join(f"127.0.0.1:{port}" for port in free_ports(2))
    scratches = [box.temporary / name for name in "ab"]
    run(*as_ordinary_user(), "mkdir", *scratches)
    shared = ["--peers", peers, "--secret-file", "s", "--stage-out", "cpkt", "out"]
    daemons = [
        box.start("daemon", "--rank", rank, "--name", f"n{rank}", "--scratch", scratch, *shared)
        for rank, scratch in enumerate(scratches)
    ]
    assert [daemon.stdout.readline() for daemon in daemons] == ["ready\n"] * 2
    write_checkpoint(box, "n1")
    for daemon in daemons:
        daemon.terminate()
    assert [daemon.wait(60) for daemon in daemons] == [1, 0]
    said = [re.search("each machine: mayfly (.*)", it.stderr.read())[1] for it in daemons]
    assert box.processes() == []

    # Each has a runtime directory of its own, and finds only its own share, as on two machines.
    run("sh", "-c", f"rm {box.runtime}/*")
    rescues = []
    for command, scratch in zip(said[::-1], scratches[::-1], strict=True):
        box.env["MAYFLY_RUNTIME_DIR"] = scratch
        rescues.append(box.start(*shlex.split(command), *SAVE))
    assert [it.wait(90) for it in rescues] == [0, 0], [it.stderr.read() for it in rescues]
    assert_whole(box.work / "out")
    for scratch in scratches:
        scratch.rmdir()


def test_a_drain_that_never_existed_fails_only_if_output_is_left_behind(box):
    (box.work / "input").write_text("staged in")
    drain = ["--name", "job", "--nodes", 2, "--stage-in", "input", "a", "--drain", "ckpt", "out"]
    box("run", *drain, "--", "true")
    mistyped = 'cd "$MAYFLY_MOUNT"; mkdir checkpoints; echo 1 > checkpoints/model'
    box("run", *drain, *script(f"{mistyped}; exit 3"), status=3)
    assert box.leftovers() == []
    said = box("run", *drain, *script(mistyped), status=OWN_FAILURE).stderr
    assert "drain ckpt" in said and "2 B in 1 file elsewhere, such as checkpoints/model" in said
    box("down", "--name", "job", "--discard")
    removed = f"{mistyped}; cp -r checkpoints ckpt; {box.words[-1]} drain --wait; rm -r ckpt"
    box("run", *drain, *script(removed))


def test_the_summary_says_what_was_drained_and_what_was_not_saved(box):
    run("sh", "-c", "mkdir data; echo 1 > data/same; echo 1 > data/changed", cwd=box.work)
    job = f"""
        cd "$MAYFLY_MOUNT"; mkdir ckpt real; ln -s real logs; echo 1234 > ckpt/a
        {box.words[-1]} drain --wait; echo 12 > ckpt/b; ln ckpt/b linked; echo 1 > logs/log
        echo 2 >> data/changed; echo 123456 > ckpt2; echo 1 > gone; rm gone
        echo 1 > asked; {box.words[-1]} stage-out asked {box.work}/asked"""
    options = [
        "--stage-in",
        "data",
        "data",
        "--drain",
        "ckpt",
        "out",
        "--stage-out",
        "logs",
        "logs",
    ]
    said = box("run", "--nodes", 3, *options, *script(job)).stderr
    assert re.search(r"drain ckpt -> \S+: 2 files, 8 B in all\n", said), said
    assert "drained 8 B in 2 files; staged out 4 B in 2 files\n" in said
    assert "written and not saved: 11 B in 2 files, such as ckpt2, data/changed\n" in said


def test_a_rescue_puts_no_torn_file_over_a_whole_one(box):
    box("up", "--name", "job", "--nodes", 2, "--drain", "ckpt", "out")
    write_checkpoint(box, "job")
    box("drain", "--name", "job", "--wait")
    tear = 'open F, ">", "$ENV{MAYFLY_MOUNT}/ckpt/weights"; syswrite F, "x" x 4e6'
    wait = 'syswrite STDOUT, "\\n"; sleep 300'
    writer = box.start("exec", "--name", "job", "--", "perl", "-e", f"{tear}; {wait}")
    writer.stdout.readline()
    kill_all(box.processes())
    assert "unfinished: ckpt/weights" in box("rescue", "job").stderr
    assert (box.work / "out/weights").read_bytes() == WEIGHTS


@pytest.mark.needs_root
@pytest.mark.parametrize("to", [None, "elsewhere"])
def test_a_buffers_changes_are_rescued(box, to):
    make = "mkdir run; cd run; for name in same gone moved; do echo $name > $name; done"
    run(*as_ordinary_user(), "sh", "-c", make, cwd=box.work)
    box("up", "--name", "job", "--nodes", 2, "--access", "preload", "--buffer", "run")
    box("exec", "--name", "job", *script("cat run/same"))
    # Nothing goes back while the source is somebody else's.
    os.chown(box.work / "run", 0, -1)
    box("exec", "--name", "job", *script("cd run; rm gone; mv moved here; echo new > new"))
    kill_all(box.processes())
    os.chown(box.work / "run", ORDINARY_UID, -1)
    assert sorted(os.listdir(box.work / "run")) == ["gone", "moved", "same"]
    box("rescue", "job", *(["--to", to] if to else []))
    found = {path.name: path.read_text() for path in (box.work / (to or "run")).iterdir()}
    assert found == {"new": "new\n"} | ({} if to else {"here": "moved\n", "same": "same\n"})
