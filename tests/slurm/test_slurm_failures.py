"""Slurm jobs that could lose their data: what is kept, who is told, and `mayfly rescue`."""

import json
import re
import time

import pytest

from harness import undocumented
from harness.slurm import (
    NODES,
    SAVE,
    WRITE,
    WRITE_AND_WAIT,
    assert_saved,
    run_without_admin,
    wait_until,
)

pytestmark = pytest.mark.needs_root

MISTYPED = "--comment=mayfly --drain cpkt out"
STATUS = "mayfly status --json > status.json"
UNTIL_TOLD = "echo written; until [ -e told ]; do sleep 0.1; done"


def listed(cluster, host, user="root"):
    return json.loads(cluster.run("mayfly", "list", "--json", host=host, user=user).stdout)[
        "instances"
    ]


def processes(cluster):
    return [it for it in cluster.leftovers() if it.startswith("/proc")]


def daemons(job):
    nodes = json.loads((job.directory / "status.json").read_text())["nodes"]
    return {node["host"]: node["pid"] for node in nodes}


def kill_keeper(job, host):
    kill = 'kill -KILL "$(cut -d" " -f4 "/proc/$1/stat")"'
    job.cluster.run("sh", "-ec", kill, "sh", daemons(job)[host], host=host)


def rescue(job, words="", *options):
    script = f"mayfly rescue {job.id} {words}"
    return job.cluster.submit(script, *options, cwd=job.directory)


def test_a_failed_epilog_is_seen_and_a_new_allocation_rescues_its_results(cluster):
    spoil = f"{WRITE}; mkdir -p out; chmod 500 out"
    job = cluster.submit(spoil, SAVE, "--output=slurm-by-%u.out").wait()
    result = job.result()
    assert result["state"] == "failed" and undocumented(result, "slurm.md") == set()
    assert "Permission denied" in job.output() and result["rescue"] in job.output()
    assert re.search(f"job {job.id} of user 5001: .*Permission denied", cluster.system_log())
    assert processes(cluster) == []

    cluster.submit(WRITE, SAVE, user="bob").wait()
    for user in ("root", "ada"):
        (kept,) = listed(cluster, "n2", user)
        assert (kept["user"], kept["job_id"], kept["state"]) == ("ada", job.id, "kept")
        assert kept["ranks"] == [1] and "Permission denied" in kept["error"]
    assert listed(cluster, "n2", "bob") == []
    assert (
        "no results"
        in cluster.submit(f"mayfly rescue {job.id}", user="bob").wait("FAILED").output()
    )
    assert "allocation of n[1-3]" in rescue(job, "", "-N2").wait("FAILED").output()

    (job.directory / "out").chmod(0o755)
    cluster.run("sh", "-c", result["rescue"], user="ada", cwd=job.directory)
    wait_until(lambda: job.result()["state"] == "complete", "the rescue", 60)
    assert_saved(job)
    cluster.await_idle()


def test_a_rescue_finds_its_nodes_among_others_and_does_without_one(cluster):
    write = (
        'mkdir "$MAYFLY_MOUNT/ckpt"; for n in n1 n2 n3; do echo $n > "$MAYFLY_MOUNT/ckpt/$n"; done'
    )
    pair = cluster.submit(write, MISTYPED, "-N2", "-wn2,n3").wait()
    assert "such as ckpt/n" in pair.output() and pair.result()["unsaved"]["files"] == 3
    rescue(pair, "--stage-out ckpt out").wait()
    assert_saved(pair)

    copied = cluster.submit(write, f"{MISTYPED} --copies 2").wait()
    words = ["salloc", "-wn2,n3", "mayfly", "rescue", copied.id, "--stage-out", "ckpt", "out"]
    cluster.run(*words, user="ada", cwd=copied.directory)
    assert_saved(copied)
    # The result file tells the node that was left out that its part is of no more use.
    cluster.submit("true").wait()


def test_a_job_with_nothing_unsaved_or_a_site_that_keeps_nothing_leaves_nothing(cluster):
    assert cluster.submit("true", SAVE).wait().result()["rescue"] is None
    assert cluster.submit("true", MISTYPED).wait().result()["state"] == "complete"
    cluster.configure("keep_for = 0\n")
    assert "not kept" in cluster.submit(WRITE, MISTYPED).wait().output()
    assert cluster.leftovers() == []
    assert "limit of 0" in cluster.submit("true", f"{SAVE} --keep-for 1h").wait("FAILED").output()


def test_results_on_several_drives_are_kept_rescued_and_expire_together(cluster):
    drives = ["/mnt/a", "/mnt/b", "/missing"]
    cluster.configure(scratch=drives)
    job = cluster.submit(f"{WRITE}; {STATUS}", MISTYPED).wait()
    assert "for your admin: cannot use the site's scratch /missing" in job.output()
    nodes = json.loads((job.directory / "status.json").read_text())["nodes"]
    assert [len(node["devices"]) for node in nodes] == [2, 2, 2]
    cluster.submit(WRITE, SAVE, user="bob").wait()
    rescue(job, "--stage-out ckpt out").wait()
    assert_saved(job)

    expiring = cluster.submit(WRITE, MISTYPED).wait()
    cluster.configure('keep_for = "1s"\n', scratch=drives[::-1][1:])
    time.sleep(1)
    cluster.submit("true").wait()
    assert "this site keeps them for 1.0 s" in expiring.result()["error"]
    for node in NODES:
        cluster.run("rmdir", *drives[:2], host=node)


def test_results_go_when_the_site_says_or_when_another_user_needs_the_space(cluster):
    fill = 'head -c {}M /dev/urandom > "$MAYFLY_MOUNT/a"; sync "$MAYFLY_MOUNT/a"'
    on_n1 = ["-N1", "-wn1"]
    cluster.run("mount", "-t", "tmpfs", "-o", "size=64m", "small", "/mnt", host="n1")
    try:
        old, new = (cluster.submit(fill.format(18), MISTYPED, *on_n1).wait() for _ in range(2))
        cluster.submit(fill.format(8), "-Cmayfly", *on_n1, user="bob").wait()
        assert [it["job_id"] for it in listed(cluster, "n1")] == [old.id, new.id]
        needy = cluster.submit(fill.format(30), "-Cmayfly", *on_n1, user="bob").wait()
        assert [it["job_id"] for it in listed(cluster, "n1")] == [new.id]
        assert f"job {needy.id} needed the room" in old.result()["error"]
        assert f"job {needy.id} needed the room" in cluster.system_log()
        assert old.result()["rescue"] is None and processes(cluster) == []

        cluster.configure('keep_for = "1s"\n')
        cluster.submit("true", *on_n1).wait()
        assert "this site keeps them for 1.0 s" in new.result()["error"]
        assert cluster.leftovers() == []
    finally:
        cluster.run("umount", "--lazy", "/mnt", host="n1")


def hook_on_n2_while_the_others_are_stopped(job):
    def signal_others(name):
        for host in ("n1", "n3"):
            job.cluster.run("kill", name, daemons(job)[host], host=host)

    signal_others("-STOP")
    try:
        job.cluster.submit("true", "-N1", "-wn2").wait()
    finally:
        signal_others("-CONT")


def test_slow_peers_are_no_evidence_that_a_job_is_over(cluster):
    job = cluster.submit(f"{WRITE}; {STATUS}; {UNTIL_TOLD}", f"{SAVE} --access preload")
    job.await_output("written")
    hook_on_n2_while_the_others_are_stopped(job)
    status = ["env", f"SLURM_JOB_ID={job.id}", "mayfly", "status"]

    def all_have_met():
        seen = [cluster.run(*status, user="ada", host=host).stdout for host in NODES]
        return not any(" down " in table for table in seen)

    wait_until(all_have_met, "the nodes to meet again", 30)

    # After an hour of this, n2 stops its daemon, and still keeps the data.
    cluster.run("touch", "--date=-2hours", f"/run/mayfly/{job.id}/alone", host="n2")
    hook_on_n2_while_the_others_are_stopped(job)
    assert [it["state"] for it in listed(cluster, "n2")] == ["kept"]
    (job.directory / "told").touch()
    assert job.wait().result()["state"] == "failed"
    cluster.run("srun", "-N3", "mayfly", "rescue", job.id, user="ada")
    assert_saved(job)


def test_a_job_of_the_hooks_goes_on_without_its_keepers(cluster):
    job = cluster.submit(f"{STATUS}; {UNTIL_TOLD}; {WRITE}", SAVE)
    job.await_output("written")
    for host in ("n1", "n3"):
        kill_keeper(job, host)
    cluster.submit("true").wait()
    (job.directory / "told").touch()
    assert_saved(job.wait())
    assert job.result()["state"] == "complete"


def test_an_allocation_whose_epilog_is_missed_on_one_node_leaves_nothing(cluster):
    directory = cluster.new_dir()
    (cluster.switches / "no-epilog-n2").touch()
    cluster.run("salloc", "-N3", SAVE, "sh", "-c", WRITE, user="ada", cwd=directory)
    cluster.await_idle()
    assert sorted(path.name for path in directory.glob("out/*")) == list(NODES)
    assert cluster.leftovers(["n1", "n3"]) == [] and processes(cluster) != []
    cluster.submit("true").wait()


def test_roots_process_for_space_ends_with_its_job_though_the_epilog_is_missed(cluster):
    failed = cluster.submit('echo 1 > "$MAYFLY_MOUNT/a"', MISTYPED, "-N1", "-wn1").wait()
    (cluster.switches / "no-epilog-n1").touch()
    look = "grep -ls ^mayfly-room /proc/[0-9]*/comm; mayfly down"
    cluster.submit(look, "-Cmayfly", "-N1", "-wn1").wait()
    wait_until(lambda: processes(cluster) == [], "the process to end", 30)
    (cluster.switches / "no-epilog-n1").unlink()
    rescue(failed, "--discard", "-N1", "-wn1").wait()


def test_a_requeue_keeps_the_earlier_result_and_its_data(cluster):
    first = f'[ -n "$SLURM_RESTART_COUNT" ] || {{ {WRITE_AND_WAIT}; }}'
    job = cluster.submit(first, MISTYPED, "--requeue")
    job.await_output("written")
    cluster.run("scontrol", "requeue", job.id)
    wait_until(lambda: job.states() == {"PENDING"}, "the requeue", 30)
    cluster.run("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")
    assert "the attempt before this one has failed" in job.wait().output()
    earlier = job.directory / f"mayfly-{job.id}.attempt-0.json"
    assert "cpkt" in json.loads(earlier.read_text())["error"]
    assert earlier.with_suffix(".log").exists()
    assert (job.result()["attempt"], job.result()["state"]) == (1, "complete")
    rescue(job, "--stage-out ckpt out").wait()
    assert_saved(job)
    assert json.loads(earlier.read_text())["state"] == "complete"


@pytest.mark.parametrize("host", ["n1", "n3"])
def test_without_an_admin_a_job_stages_out_after_its_keeper_is_killed(cluster, host):
    job = cluster.submit(run_without_admin(f"{WRITE}; {STATUS}; {UNTIL_TOLD}", "--deadline 3s"))
    job.await_output("written")
    kill_keeper(job, host)
    (job.directory / "told").touch()
    assert_saved(job.wait())


def test_without_an_admin_a_failure_after_a_kill_reaches_the_system_log(cluster):
    spoil = f"{WRITE}; {STATUS}; mkdir -p out; chmod 500 out; {UNTIL_TOLD}"
    job = cluster.submit(run_without_admin(spoil, "--deadline 3s"))
    job.await_output("written")
    kill_keeper(job, "n1")
    (job.directory / "told").touch()
    assert "To stage it out" in job.wait("FAILED").output()
    assert re.search(f"job {job.id} of user 5001: .*Permission denied", cluster.system_log())
    (job.directory / "out").chmod(0o700)
    rescue(job, "--scratch /mnt").wait()
    assert_saved(job)


def test_without_an_admin_a_job_stages_out_after_its_users_logout(cluster):
    """That is when systemd clears /dev/shm."""
    assert_saved(
        cluster.submit(run_without_admin(f"{WRITE}; srun sh -c 'rm -rf /dev/shm/*'")).wait()
    )


def test_without_an_admin_a_failure_outlives_the_job(cluster):
    up = 'mayfly up --scratch /mnt --stage-out cpkt out; eval "$(mayfly env)"'
    job = cluster.submit(f"{up}; {WRITE_AND_WAIT}")
    job.await_output("written")
    job.cancel()
    command = re.search("To stage it out: (.*)'", job.wait("CANCELLED").output())[1]
    assert processes(cluster) == [] and f"job {job.id} of user" in cluster.system_log()
    words = f"{command} --stage-out ckpt out' --wait"
    cluster.run("sh", "-c", words, user="ada", cwd=job.directory)
    assert_saved(job)


def test_a_full_destination_costs_neither_route_its_results(cluster):
    """The hooks wait for space until the site's deadline, and `run` until Slurm kills it."""
    cluster.configure('stage_out_deadline = "3s"\n')
    full = cluster.new_dir()
    for node in NODES:
        cluster.run("mount", "-t", "tmpfs", "-o", "size=64k", "full", full, host=node)
    write = 'head -c 1M /dev/urandom | tee copy > "$MAYFLY_MOUNT/ckpt"'
    options = f"--stage-out ckpt {full}/ckpt"
    run = f"exec mayfly run --scratch /mnt {options} -- sh -c '{write}; echo written; sleep 300'"
    try:
        hooks, alone = cluster.submit(write, f"--comment=mayfly {options}"), cluster.submit(run)
        alone.await_output("written")
        alone.cancel()
        assert "No space left" in hooks.wait().output()
        assert "mayfly rescue run-" in alone.wait("CANCELLED").output()
    finally:
        for node in NODES:
            cluster.run("umount", "--lazy", full, host=node)
    wait_until(lambda: processes(cluster) == [], "Slurm to kill the daemons", 30)
    for job in (hooks, alone):
        rescue(job, "--scratch /mnt --to saved").wait()
        assert (job.directory / "saved").read_bytes() == (job.directory / "copy").read_bytes()


def test_a_long_stage_in_survives_the_registration_of_its_node(cluster):
    """Slurm fails a job that has no step on its node after BatchStartTimeout and 10 s."""
    data, slow = cluster.new_dir(), cluster.new_dir()
    (data / "file").write_text("staged\n")
    # The source hangs for as long as its file system is stopped.
    start = f"bindfs -f {data} {slow} >/dev/null 2>&1 & until [ -e {slow}/file ]; do :; done"
    pid = cluster.run("sh", "-c", f"{start}; kill -STOP $!; echo $!", host="n1").stdout.strip()
    try:
        comment = f"--comment=mayfly --stage-in {slow}/file a"
        job = cluster.submit('cat "$MAYFLY_MOUNT/a"', comment, "--no-requeue")
        wait_until(lambda: (job.directory / f"mayfly-{job.id}.json").exists(), "the prolog", 30)
        step = f"srun -N3 '{comment}' sh -c 'cat $MAYFLY_MOUNT/a' > by-srun 2>&1 < /dev/null"
        cluster.run("setsid", "--fork", "sh", "-c", f"exec {step}", user="ada", cwd=job.directory)
        time.sleep(23)
        for _ in range(2):
            cluster.run("scontrol", "reconfigure")
            time.sleep(2)
        assert job.states() == {"RUNNING"} and job.output() == ""
    finally:
        cluster.run("kill", "-CONT", pid, host="n1")
        try:
            job.wait()
            cluster.await_idle()
        finally:
            cluster.run("umount", "--lazy", slow, host="n1")
    assert job.output() == "staged\n"
    assert (job.directory / "by-srun").read_text().count("staged\n") == len(NODES)
