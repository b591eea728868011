"""Both routes into Slurm, on a real cluster. After each test, every node is idle and clean."""

import json
import os
import random
import shlex
import shutil
import sys

import pytest

from harness import REPOSITORY, run, undocumented
from harness.slurm import (
    EXAMPLES,
    NODES,
    SAVE,
    WRITE,
    WRITE_AND_WAIT,
    assert_saved,
    run_without_admin,
    wait_until,
)

pytestmark = pytest.mark.needs_root


@pytest.mark.parametrize("example", ["torchrun.sbatch", "torchrun-no-admin.sbatch"])
def test_three_nodes_train_and_the_checkpoint_arrives(cluster, example):
    directory = cluster.new_dir()
    run(
        sys.executable, REPOSITORY / "examples/make_images.py", directory / "images", "--count", 300
    )
    shutil.copy(EXAMPLES / "train_ddp.py", directory)
    job = cluster.submit(EXAMPLES / example, cwd=directory).wait()
    assert job.output().count("of 3 trained on 100 images") == 3
    assert os.listdir(directory / "results") == ["last.pt"]
    run(sys.executable, "-m", "zipfile", "--test", directory / "results/last.pt")


def test_a_job_has_the_mount_the_shim_and_the_commands(cluster):
    directory = cluster.new_dir()
    source = directory / "for the project"
    source.write_text("shared\n")
    os.chown(source, 0, 5100)
    source.chmod(0o640)
    script = f"""
        cat "$MAYFLY_MOUNT/a"; {WRITE}
        srun printenv LD_PRELOAD | tr : '\\n' | grep -c libmayfly
        mayfly stage-in 'for the project' b; mayfly stage-out b copy
        mayfly status --json > status.json; mayfly status | grep -c ' up .* 1.0G$'
        srun sh -c 'stat -c %U $(dirname $(grep -ls ^mayfly /proc/[0-9]*/comm))/task/*' | sort -u"""
    comment = "--comment=mayfly --stage-in 'for the project' a --stage-out ckpt out-$SLURM_JOB_ID"
    job = cluster.submit(script, comment, cwd=directory, path="/usr/bin:/bin").wait()
    lines = [line for line in job.output().splitlines() if not line.startswith("mayfly: stage")]
    assert lines == ["shared", "3", "3", "ada"]
    assert (directory / "copy").read_text() == "shared\n"
    assert (directory / f"out-{job.id}/n3").stat().st_uid == 5001
    assert job.result()["state"] == "complete"
    assert job.result()["stage_out"][0]["copied"] == {"files": 3, "bytes": 9}
    assert job.result()["version"] == 1
    assert undocumented(job.result(), "slurm.md") == set()


def test_the_benchmark_runs_across_the_nodes_of_a_job(cluster, speed):
    shutil.copy(speed, cluster.bin / "speed")
    size = "--quick=1000 --rounds=1"
    job = cluster.submit(f"speed files {size} --mayfly mayfly --scratch /mnt --out .").wait()
    report = json.loads((job.directory / "speed.json").read_text())
    rates = [row["median"] for row in report["results"] if row["file_system"] == "mayfly"]
    assert report["nodes"] == len(NODES) and len(rates) == 11 and min(rates) > 0, job.output()


def test_a_job_that_did_not_ask_is_not_touched(cluster):
    script = """srun sh -c 'env; ls /run/mayfly /mnt 2>&1; true' |
        grep -E '^(MAYFLY|LD_PRELOAD|mayfly|[0-9]+$)' || :"""
    job = cluster.submit(script, "--comment=mayfly paper, baseline").wait()
    assert job.output() == ""
    assert os.listdir(job.directory) == [f"slurm-{job.id}.out"]


def test_mistakes_fail_the_job_with_the_reason_and_drain_nothing(cluster):
    secret = cluster.directory / "only-root"
    secret.write_text("secret")
    secret.chmod(0o600)
    cluster.run("touch", "/dev/shm/in-the-way", host="n2")
    mistakes = {
        "--stage-inn a b": "--stage-inn",
        f"--stage-in {secret} a": f"{secret}: Permission denied",
        "--stage-out a /etc/mayfly-results": "/etc/mayfly-results",
        "--scratch /tmp": "--scratch",
        "--capacity 2G": "limit of 1.0 GiB",
        "--mount /dev/shm": "on n2: the mount /dev/shm would hide",
    }
    jobs = [cluster.submit("echo ran", f"--comment=mayfly {words}") for words in mistakes]
    for job, named in zip(jobs, mistakes.values(), strict=True):
        assert named in job.wait("FAILED").output()
        assert "ran\n" not in job.output()
        assert named in job.result()["error"]
    cluster.run("rm", "/dev/shm/in-the-way", host="n2")


def test_the_epilog_waits_for_the_last_node_after_a_cancel(cluster):
    late = """srun sh -c 'trap "" TERM; echo waiting; test $(hostname) = n3 || exit 0
        until [ -e cancelled ]; do sleep 0.1; done; sleep 2; echo n3 > "$MAYFLY_MOUNT/ckpt/n3"'"""
    # As an orphan, srun is out of reach of the SIGTERM that would make it kill its tasks.
    script = f'{WRITE}; rm "$MAYFLY_MOUNT/ckpt/n3"; setsid --fork {late}; sleep 300'
    job = cluster.submit(script, SAVE)
    job.await_output("waiting\n" * 3)
    job.cancel()
    (job.directory / "cancelled").touch()
    assert_saved(job.wait("CANCELLED"))
    assert job.result()["state"] == "complete"


def test_stage_in_ends_at_a_cancel_or_at_its_deadline(cluster, slow_source):
    comment = f"--comment=mayfly --stage-in {slow_source} data --stage-out data out"
    job = cluster.submit("echo ran", comment)
    open_files = ["sh", "-c", "ls -l /proc/[0-9]*/fd 2>&1; true"]
    wait_until(
        lambda: str(slow_source) in cluster.run(*open_files, host="n1").stdout,
        "stage-in to begin",
        30,
    )
    job.cancel()
    job.wait("CANCELLED", timeout=30)
    assert "ended during stage-in" in job.result()["error"]
    assert not (job.directory / "out").exists()

    cluster.configure('stage_in_deadline = "1s"\n')
    assert "limit of 1.0 s" in cluster.submit("echo ran", comment).wait("FAILED").output()


def test_both_routes_stage_out_at_the_time_limit(cluster):
    jobs = [
        cluster.submit(WRITE_AND_WAIT, SAVE, "-t9"),
        cluster.submit(run_without_admin(WRITE_AND_WAIT), "-t9"),
    ]
    for job in jobs:
        job.await_output("written")
        cluster.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    for job in jobs:
        assert_saved(job.wait("TIMEOUT"))


def test_a_requeued_job_starts_afresh_from_what_it_saved(cluster):
    directory = cluster.new_dir()
    cluster.run("mkdir", "out", user="ada", cwd=directory)
    script = f"""
        cd "$MAYFLY_MOUNT"; echo found: * ckpt/*; touch unsaved; cd "$OLDPWD"
        [ -n "$SLURM_RESTART_COUNT" ] || {{ {WRITE_AND_WAIT}; }}"""
    job = cluster.submit(script, f"{SAVE} --stage-in out ckpt", "--requeue", cwd=directory)
    job.await_output("written")
    cluster.run("scontrol", "requeue", job.id)
    wait_until(lambda: job.states() == {"PENDING"}, "the requeue", 30)
    assert cluster.leftovers() == []
    # Slurm would wait two minutes, for the first run's credential to expire.
    cluster.run("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")
    assert "found: ckpt ckpt/n1 ckpt/n2 ckpt/n3\n" in job.wait().output()


@pytest.mark.parametrize(("copies", "lost"), [(1, "n2"), (2, "n2"), (2, "n1")])
def test_a_job_loses_a_node(cluster, copies, lost):
    directory = cluster.new_dir()
    weights = random.Random(1).randbytes(24 << 20)
    (directory / "weights").write_bytes(weights)
    script = """mkdir "$MAYFLY_MOUNT/ckpt"
        for n in $(seq 20); do echo $n > "$MAYFLY_MOUNT/ckpt/$n"; done
        cp weights "$MAYFLY_MOUNT/ckpt/"; echo written; sleep 300"""
    job = cluster.submit(script, f"{SAVE} --copies {copies}", "--no-requeue", cwd=directory)
    job.await_output("written")
    cluster.crash(lost)
    try:
        job.wait("NODE_FAIL")
        left = cluster.leftovers(set(NODES) - {lost})
        # With one copy the lost node might come back, and the others keep their part for that.
        assert bool(left) == (copies == 1) and not [it for it in left if it.startswith("/proc")]
    finally:
        cluster.boot(lost)
    # The node shows as idle just before it runs the lost job's epilog. Another job outlasts that.
    cluster.submit("true").wait()
    saved = {path.name: path.read_bytes() for path in directory.glob("out/[!.]*")}
    whole = {str(n): b"%d\n" % n for n in range(1, 21)} | {"weights": weights}
    if copies == 2:
        assert job.result()["state"] == "complete", job.result()
        assert saved == whole
    else:
        assert job.result()["state"] == "failed"
        assert saved == {}
        cluster.submit(f"mayfly rescue {job.id} --discard").wait()
    assert any("down" in line for line in job.result()["summary"])
    assert (directory / f"mayfly-{job.id}.log").read_text().count(" serving") == len(NODES) - 1


def test_a_hung_daemon_is_replaced_before_it_can_hold_up_its_node(cluster):
    script = f"""{WRITE}
        pid() {{ mayfly status --json | grep -o '"pid": [0-9]*' | head -1 | cut -d" " -f2; }}
        hung=$(pid); MAYFLY_NODE_DIR= sh -c 'kill -STOP $0; ls "$MAYFLY_MOUNT" || :' $hung
        while [ -e /proc/$hung ]; do sleep 0.1; done"""
    assert_saved(cluster.submit(script, f"{SAVE} --access both").wait())


def test_an_epilog_with_no_prolog(cluster):
    for node in NODES:
        (cluster.switches / f"no-prolog-{node}").touch()
    cluster.submit("true", SAVE).wait()
    (cluster.switches / "no-prolog-n1").unlink()
    (cluster.switches / "no-prolog-n3").unlink()
    assert "no daemon answered on n2" in cluster.submit("true", SAVE).wait("FAILED").output()


def test_daemons_do_not_outlive_a_job_whose_epilog_is_missed(cluster):
    for node in NODES:
        (cluster.switches / f"no-epilog-{node}").touch()
    job = cluster.submit(WRITE, SAVE).wait()
    wait_until(
        lambda: not any(it.startswith("/proc") for it in cluster.leftovers()),
        "the daemons to leave",
        40,
    )
    assert_saved(job)
    cluster.submit("true").wait()


def test_a_prolog_sweeps_up_after_a_missed_epilog_and_a_reboot(cluster):
    for node in NODES:
        (cluster.switches / f"no-epilog-{node}").touch()
    job = cluster.submit(f"mayfly status --json > status.json; {WRITE_AND_WAIT}", SAVE)
    job.await_output("written")
    kill_with_keeper = 'kill -STOP "$1"; kill -KILL "$(cut -d" " -f4 "/proc/$1/stat")" "$1"'
    for node in json.loads((job.directory / "status.json").read_text())["nodes"]:
        cluster.run("sh", "-ec", kill_with_keeper, "sh", node["pid"], host=node["host"])
    job.cancel()
    job.wait("CANCELLED")
    cluster.run(
        "sh", "-c", f"umount --lazy /run/mayfly/{job.id}/user/mount; rm -r /run/mayfly", host="n3"
    )
    assert cluster.leftovers(["n3"]) != []
    cluster.submit("true").wait()
    assert job.result()["state"] == "failed"
    for switch in cluster.switches.iterdir():
        switch.unlink()
    cluster.submit(f"mayfly rescue {job.id}").wait()
    assert_saved(job)


def test_a_job_may_end_its_file_system_early(cluster):
    saving = cluster.submit(f"{WRITE}; mayfly down; srun true", SAVE)
    discarding = cluster.submit(f"{WRITE}; mayfly down --discard", SAVE)
    assert_saved(saving.wait())
    assert saving.result()["state"] == "complete"
    assert "--discard" in discarding.wait().result()["error"]
    assert not (discarding.directory / "out").exists()


def test_a_task_may_start_while_its_node_removes_the_file_system(cluster):
    # Without its note of readiness, n2 looks as it does halfway through its removal.
    halfway = """srun -N1 -n1 -w n2 sh -c 'rm "$MAYFLY_NODE_DIR/ready"'"""
    job = cluster.submit(f"{WRITE}; {halfway}; (sleep 1; mayfly down) & srun true; wait $!", SAVE)
    assert_saved(job.wait())
    assert "has no file system" not in job.output()


def test_a_job_array(cluster):
    job = cluster.submit(EXAMPLES / "array.sbatch").wait()
    results = [(job.directory / f"results/{n}/numbers").read_text() for n in (1, 2, 3)]
    assert results == ["1\n", "1\n2\n", "1\n2\n3\n"]


def test_salloc_is_served_by_both_routes(cluster):
    directory = cluster.new_dir()
    attach = "srun --task-prolog=/bin/true sh -c 'unset MAYFLY_MOUNT MAYFLY_NODE_DIR; mayfly env'"
    exports = cluster.run(
        "salloc", "-N2", "-C", "mayfly", "sh", "-c", attach, user="ada", cwd=directory
    )
    assert exports.stdout.count("export MAYFLY_MOUNT=/run/mayfly/") == 2

    inside = ["sh", "-ec", f"{WRITE}; mayfly status"]
    words = ["salloc", "-N3", "mayfly", "run", "--scratch", "/mnt", "--stage-out", "ckpt", "out"]
    assert cluster.run(*words, "--", *inside, user="ada", cwd=directory).stdout.count("  up  ") == 3
    assert sorted(os.listdir(directory / "out")) == list(NODES)
    assert not [it for it in cluster.leftovers(["login"]) if "mayfly" in it or "/proc" in it]


def test_a_process_is_a_leftover_of_its_own_host_alone(cluster):
    waiting = cluster.new_dir() / "mayfly-wait"
    shutil.copy("/bin/sleep", waiting)
    for host in ("login", "n2"):
        start = f"{waiting} 60 >/dev/null 2>&1 & until grep -q mayfly /proc/$!/comm; do :; done"
        pid = cluster.run("sh", "-c", f"{start}; echo $!", host=host).stdout.strip()
        try:
            hosts = ("login", *NODES)
            found = [(on, it) for on in hosts for it in cluster.leftovers([on]) if "/proc" in it]
        finally:
            end = f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.05; done"
            cluster.run("sh", "-c", end, host=host)
        assert found == [(host, f"/proc/{pid}/status")]


def test_both_routes_report_on_every_node(cluster):
    report = "--report report.json"
    jobs = [cluster.submit(WRITE, f"{SAVE} {report}").wait()]
    jobs.append(cluster.submit(run_without_admin(WRITE, report)).wait())
    for job in jobs:
        nodes = json.loads((job.directory / "report.json").read_text())["nodes"]
        assert [node["activity"]["written"]["bytes"] for node in nodes] == [3] * len(NODES)
    assert "  wrote 9 B in 3 files" in jobs[0].result()["summary"]
    assert "  wrote 9 B in 3 files" in jobs[1].output()


def test_host_lists_are_read_as_slurm_reads_them(cluster):
    """`mayfly daemon` names the peers that never came, in the order of their ranks."""
    directory = cluster.new_dir()
    cluster.run(
        "sh", "-c", "umask 077; head -c 32 /dev/urandom > secret", user="ada", cwd=directory
    )
    generator = random.Random(1)

    def ranges():
        starts = [generator.randrange(120) for _ in range(generator.randint(1, 3))]
        width = generator.randint(1, 4)
        return ",".join(
            f"{start:0{width}}-{start + generator.randrange(4):0{width}}" for start in starts
        )

    lists = [
        "node[01-03,7]",
        "gpu-[1-2]-[3-4]",
        "b",
        "a",
        "a",
        *(f"r[{ranges()}]" for _ in range(20)),
    ]
    lists += [f"r[{ranges()}]n[{ranges()}]" for _ in range(5)]
    expected = cluster.run("scontrol", "show", "hostnames", ",".join(lists)).stdout.split()
    peers = ",".join(f"{hosts}:7700" for hosts in ["localhost", *lists])
    words = ["mayfly", "daemon", "--rank", 0, "--peers", peers, "--secret-file", "secret"]
    failed = cluster.run(
        *words, "--barrier-deadline", "0.1", "--access=preload", user="ada", cwd=directory, status=1
    )
    assert f" on {', '.join(f'{host}:7700' for host in expected)} within" in failed.stderr


@pytest.mark.parametrize("has_hooks", [True, False])
def test_one_line_serves_the_jobs_own_folder_to_every_node(cluster, has_hooks):
    directory = cluster.new_dir()
    cluster.run(
        "sh", "-c", "mkdir data; echo old > data/file; touch gone", user="ada", cwd=directory
    )
    script = """export LD_LIBRARY_PATH=$PWD/data; rm gone; mkdir out; ! touch data/file 2> /dev/null
        srun sh -ec 'cp data/file out/$(hostname); stat -f -c %t out'"""
    line = "--dataset data --buffer ."
    if has_hooks:
        job = cluster.submit(script, f"--comment=mayfly {line}", cwd=directory)
    else:
        command = f"mayfly run --scratch /mnt {line} -- bash -ec {shlex.quote(script)}"
        job = cluster.submit(command, cwd=directory)
    output = job.wait().output()
    assert output.count("4d464c59") == len(NODES) and "conflict" not in output, output
    assert "ld.so" not in output
    assert {path.name: path.read_text() for path in directory.glob("out/*")} == dict.fromkeys(
        NODES, "old\n"
    )
    assert not (directory / "gone").exists()
