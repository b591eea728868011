"""Jobs with `--no-kill` and two copies, which go on when a node is lost."""

import os
import shutil
import sys

import pytest

from harness import run
from harness.slurm import EXAMPLES, NODES, SAVE, WRITE, assert_saved, run_without_admin, wait_until

pytestmark = [pytest.mark.needs_root, pytest.mark.timeout(300)]

TWO_COPIES = "--copies 2 --deadline 3s"
# Runs the example, and holds the last node up in its third save.
HELD_UP = """
import os, runpy, socket, time
syncs, fsync = [], os.fsync
def hold_up(descriptor):
    syncs.append(descriptor)
    if socket.gethostname() == "n3" and len(syncs) == 3:
        print("in the middle of a save", flush=True)
        time.sleep(300)
    fsync(descriptor)
os.fsync = hold_up
runpy.run_path("example.py", run_name="__main__")
"""
LOAD = """
import sys, torch
from torch.distributed import checkpoint
state = {"5.weight": torch.zeros(512, 512)}
checkpoint.load(state, checkpoint_id=sys.argv[1], no_dist=True)
assert state["5.weight"].any()
"""


def crash_and_wait(job, node):
    job.cluster.crash(node)
    try:
        job.wait(timeout=90)
    finally:
        print(job.output())
        job.cluster.boot(node)
    # The node shows as idle just before it runs the lost job's epilog. Another job outlasts that.
    job.cluster.submit("true").wait()


def test_elastic_training_resumes_from_the_pool(cluster):
    directory = cluster.new_dir()
    shutil.copy(EXAMPLES / "train_elastic.py", directory / "example.py")
    (directory / "train_elastic.py").write_text(HELD_UP)
    job = cluster.submit(EXAMPLES / "elastic.sbatch", cwd=directory)
    wait_until(lambda: "in the middle of a save" in job.output(), "the third save", 150)
    crash_and_wait(job, "n3")

    assert job.output().count("of 2 starts after step 20") == 2, job.output()
    result = job.result()
    assert result["state"] == "complete", result
    summary = "\n".join(result["summary"])
    assert "node 2: lost" in summary and "loaded" not in summary and "spared" not in summary
    assert set(os.listdir(directory / "checkpoints")) == {"done", *map(str, range(10, 61, 10))}
    run(sys.executable, "-c", LOAD, directory / "checkpoints/60")


def lose_the_first_to_start(cluster, options=""):
    """Runs a job with no admin in which n2 sets the mount point up, and is lost."""
    script = f"""{WRITE}; echo written; until [ -e go ]; do sleep 0.1; done
        for n in $(seq 20); do echo $n > "$MAYFLY_MOUNT/$n"; done; rm "$MAYFLY_MOUNT"/[0-9]*"""
    script = run_without_admin(f"unset SLURM_TASK_PROLOG; {script}", f"{TWO_COPIES} {options}")
    prolog = cluster.script("n2-first", '[ "$(hostname)" = n2 ] || sleep 1')
    job = cluster.submit(f"export SLURM_TASK_PROLOG={prolog}; {script}", "--no-kill")
    job.await_output("written")
    cluster.lab("crash", "n2")
    (job.directory / "go").touch()
    crash_and_wait(job, "n2")
    assert_saved(job)


def test_a_job_with_no_admin_goes_on(cluster):
    lose_the_first_to_start(cluster)


@pytest.mark.parametrize("mount", ["new/mount", "old"])
def test_a_mount_point_on_a_shared_file_system_is_put_back(cluster, mount):
    real, shared = cluster.new_dir(), cluster.new_dir()
    cluster.run("mkdir", "--mode=750", real / "old", user="ada")
    for node in NODES:
        cluster.run("bindfs", real, shared, host=node)
    try:
        lose_the_first_to_start(cluster, f"--access preload --mount {shared / mount}")
    finally:
        for node in ("n1", "n3"):
            cluster.run("umount", shared, host=node)
    assert {path.name: path.stat().st_mode & 0o777 for path in real.rglob("*")} == {"old": 0o750}


def test_a_node_that_comes_back_empty_takes_its_place_again(cluster):
    script = f"""{WRITE}; echo written; until [ -e go ]; do sleep 0.1; done
        srun -N1 -n1 --nodelist=n3 sh -c 'cat "$MAYFLY_MOUNT"/ckpt/*; mayfly status'"""
    job = cluster.submit(script, f"{SAVE} --copies 2", "--no-kill")
    job.await_output("written")
    cluster.lab("crash", "n3")
    cluster.lab("boot", "n3")
    cluster.run(cluster.bin / "mayfly", "slurm", "rejoin", cluster.site, host="n3")
    (job.directory / "go").touch()
    assert "n1\nn2\nn3\n" in job.wait().output() and "lost" not in job.output()
    assert_saved(job)
