"""Jobs that share nodes, and what a site can limit."""

import json
import os
import time

import pytest

from harness.containers import make_image
from harness.slurm import (
    EXAMPLES,
    NODES,
    SAVE,
    WRITE,
    Cluster,
    assert_saved,
    run_without_admin,
    wait_until,
)

pytestmark = pytest.mark.needs_root
CAPACITY = 'stat -f -c "capacity %b %S" "$MAYFLY_MOUNT"'
MIB = 1 << 20


@pytest.fixture(scope="module")
def lab(mayfly):
    cluster = Cluster(
        mayfly, "SelectTypeParameters=CR_Core_Memory", "DefMemPerCPU=100", capacity=""
    )
    yield cluster
    cluster.close()


def capacity(job):
    job.await_output("capacity")
    blocks, size = job.output().split()[1:3]
    return int(blocks) * int(size)


def test_jobs_are_promised_their_share_and_never_more_than_there_is(cluster):
    cluster.run("mount", "-o", "remount,size=400m", "/mnt", host="n1")
    options = ["-N1", "-wn1", "-Cmayfly", "--mem=500"]
    jobs = [cluster.submit(f"{CAPACITY}; sleep 60", *options, f"-c{n}") for n in (1, 1, 2, 4)]
    shares = [capacity(job) / MIB for job in jobs]
    assert shares == pytest.approx([45, 45, 90, 180], rel=0.05) and sum(shares) <= 400

    listed = json.loads(cluster.run("mayfly", "list", "--json", host="n1").stdout)["instances"]
    assert {(it["job_id"], it["user"]) for it in listed} == {(job.id, "ada") for job in jobs}
    assert all(it["bytes"] is not None for it in listed)
    assert f"job {jobs[0].id} of user 5001 has started, with 4" in cluster.system_log()
    cluster.run("mount", "-o", "remount,size=4g", "/mnt", host="n1")


@pytest.mark.parametrize("has_hooks", [True, False])
def test_scratch_in_memory_keeps_within_the_jobs_limit(cluster, has_hooks):
    fill = 'head -c 300M /dev/zero > "$MAYFLY_MOUNT/file" || rm "$MAYFLY_MOUNT/file"'
    script = f'{CAPACITY}; mkdir "$MAYFLY_MOUNT/ckpt"; {fill}'
    options = ["-N1", "-c8", "--mem=200"] + ["-Cmayfly"] * has_hooks
    job = cluster.submit(script if has_hooks else run_without_admin(script), *options).wait()
    assert 50 * MIB < capacity(job) < 200 * MIB
    assert "No space left on device" in job.output()


def test_the_epilog_ends_all_that_the_daemons_have_started(cluster):
    job = cluster.submit("echo started; sleep 60", "-N1", "-wn1", "-Cmayfly")
    job.await_output("started")
    members = f"$(find /sys/fs/cgroup -name job-{job.id})/cgroup.procs"
    names = cluster.run("sh", "-c", f"ps -o comm= -p $(paste -sd, {members})", host="n1").stdout
    assert {"mayfly-daemon", "mayfly-keeper"} <= set(names.split())
    stray = f"setsid sleep 300 >&- 2>&- & echo $! | tee {members}"
    stray = cluster.run("sh", "-c", stray, host="n1").stdout.strip()
    job.cancel()
    job.wait("CANCELLED")
    wait_until(lambda: cluster.run("ps", stray, host="n1", status=None).returncode, "its end", 5)


def test_a_site_chooses_who_may_ask(cluster):
    cluster.configure('groups = ["nobody-has-this", "project"]\n')
    assert_saved(cluster.submit(WRITE, SAVE).wait())
    refused = cluster.submit("true", "-Cmayfly", user="bob").wait("FAILED")
    assert "only for the groups nobody-has-this, project" in refused.output()
    assert f"job {refused.id} of user 5002 gets no file system" in cluster.system_log()
    cluster.submit("true", user="bob").wait()


def test_a_site_limits_how_hard_a_job_pulls(cluster):
    cluster.configure('source_rate = "6M/s"\n')
    directory = cluster.new_dir()
    (directory / "data").write_bytes(os.urandom(24 * MIB))
    began = time.monotonic()
    script = 'cmp data "$MAYFLY_MOUNT/data"'
    cluster.submit(script, "--comment=mayfly --stage-in data data", cwd=directory).wait()
    assert time.monotonic() - began > 24 / 6


def test_a_warning_does_not_kill_a_script_that_has_no_handler(cluster):
    scripts = [f"{WRITE}; echo written; sleep 5", f"{WRITE}; echo written; exec srun sleep 5"]
    jobs = [cluster.submit(run_without_admin(script)) for script in scripts]
    handler = "trap 'echo warned; exit 0' USR1; sleep 30 & wait"
    jobs.append(
        cluster.submit(run_without_admin(f'{WRITE}; echo written; exec srun sh -c "{handler}"'))
    )
    for job in jobs:
        job.await_output("written")
    time.sleep(1)
    for job in jobs:
        job.cancel("--batch", "--signal=USR1")
    for job in jobs:
        assert_saved(job.wait())
    assert jobs[2].output().count("warned") == len(NODES)


def test_a_source_whose_folders_have_other_times_on_each_node(cluster):
    files, source = cluster.new_dir(), cluster.new_dir()
    (files / "class").mkdir()
    for number in range(30):
        (files / f"class/{number}").write_text(f"{number}\n")
    mount = f"""mkdir -p /run/upper/class /run/work
        mount -t overlay -o lowerdir={files},upperdir=/run/upper,workdir=/run/work nfs {source}"""
    for node in NODES:
        cluster.run("sh", "-ec", mount, host=node)
    comment = f"--comment=mayfly --dataset {source} lazy --stage-in {source} staged"
    script = """srun sh -c 'cd "$MAYFLY_MOUNT"; cat lazy/*/* staged/*/* | wc -l'"""
    assert cluster.submit(script, comment).wait().output().split()[:3] == ["60"] * 3
    for node in NODES:
        cluster.run("umount", source, host=node)


def test_apptainer_in_a_job_sees_the_dataset_and_the_buffer(cluster):
    directory = cluster.new_dir()
    image = make_image(directory / "image")
    (directory / "data").mkdir()
    (directory / "data/file").write_bytes(b"x" * 1000)
    job = cluster.submit(EXAMPLES / "apptainer.sbatch", cwd=directory, arguments=[image]).wait()
    assert [path.read_text() for path in directory.glob("results/*")] == ["1000\n"] * 2
    assert job.result()["stage_out"][0]["drained"]["files"] == 2
    assert "ld.so" not in job.output()


def test_a_script_in_a_pid_namespace_of_its_own_keeps_its_file_system(cluster):
    """As from Slurm 25.11, where SLURM_TASK_PID means nothing outside the job."""
    script = f"""
        unshare --user --map-current-user --pid --fork --mount-proc \\
            sh -c 'SLURM_TASK_PID=$$ {cluster.site}/task-prolog; sleep 9' >/dev/null
        {WRITE}"""
    assert_saved(cluster.submit(script, SAVE).wait())
