"""Jobs of two frameworks are requeued at random moments, and resume as they would without Mayfly.

A job that writes directly finds every checkpoint that it has saved, and at most a part of the one
that it was saving. After a node's crash the job may find an earlier state, but one that it had.
"""

import random
import shutil
import sys
import time
from collections import namedtuple
from pathlib import Path

import pytest

from harness import run
from harness.slurm import Cluster, wait_until

pytestmark = [pytest.mark.needs_root, pytest.mark.timeout(3600)]

REQUEUES = 20
CRASHES = 4
START_S = 300
PROGRAM = Path(__file__).with_name("resuming_job.py")
COMMENT = "--comment=mayfly --stage-in out ckpt --drain ckpt out --drain-deletes"
# For each: its tasks, and the modules that are compiled once and not in every attempt.
FRAMEWORKS = {
    "distributed_checkpoint": (2, "import torch.distributed.checkpoint"),
    "trainer": (1, "from transformers import GPT2LMHeadModel, Trainer"),
}

Entry = namedtuple("Entry", "attempt event step digest")


@pytest.fixture
def cluster(mayfly):
    cluster = Cluster(mayfly)
    yield cluster
    cluster.close()


def journal(job):
    lines = (line.split() for line in (job.directory / "journal").read_text().splitlines())
    return [Entry(int(attempt), event, int(step), digest) for attempt, event, step, digest in lines]


def entries(job, attempt, event):
    return [it for it in journal(job) if (it.attempt, it.event) == (attempt, event)]


def await_resumption(job, attempt):
    def has_resumed():
        assert job.states() <= {"PENDING", "RUNNING", "CONFIGURING"}, job.output()
        time.sleep(0.3)
        return entries(job, attempt, "resumed")

    return wait_until(has_resumed, f"attempt {attempt} to resume", START_S)[0]


def check_resumption(job, resumed, crashed):
    before = resumed.attempt - 1
    start = entries(job, before, "resumed")[0].step
    begun, saved = ([it.step for it in entries(job, before, e)] for e in ("saving", "saved"))
    assert resumed.step >= (start if crashed else max(saved, default=start))
    if resumed.step:
        states = {(it.step, it.digest) for it in journal(job) if it.event == "saving"}
        assert (resumed.step, resumed.digest) in states
    # Only a save that was cut short may leave a part of a checkpoint.
    inherited = {it.step for it in entries(job, before, "skipped")}
    cut_short = {resumed.step + 1} if crashed else set(begun) - set(saved)
    assert {it.step for it in entries(job, resumed.attempt, "skipped")} <= cut_short | inherited


def requeue(job, crashed_node):
    cluster = job.cluster
    if crashed_node:
        cluster.crash(crashed_node)
        cluster.boot(crashed_node)
    else:
        cluster.run("scontrol", "requeue", job.id)
    wait_until(lambda: job.states() == {"PENDING"}, "the requeue", START_S)
    cluster.await_idle()
    # Slurm would wait two minutes, for the last attempt's credential to expire.
    cluster.run("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_job_resumes_after_every_requeue(cluster, framework):
    tasks, imports = FRAMEWORKS[framework]
    run(sys.executable, "-c", imports, env={"PYTHONDONTWRITEBYTECODE": ""}, timeout=START_S)
    directory = cluster.new_dir()
    shutil.copy(PROGRAM, directory)
    cluster.run("sh", "-c", "mkdir out; touch journal", user="ada", cwd=directory)
    script = f"""export FIRST_NODE=$(hostname) HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
        srun -N{tasks} -n{tasks} python {PROGRAM.name} {framework} "$MAYFLY_MOUNT/ckpt" """
    options = [COMMENT, "--requeue", "--open-mode=append", "--nodes=2", "--nodelist=n1,n2"]
    job = cluster.submit(
        script.replace("python", f"{cluster.tools}/python"), *options, cwd=directory
    )

    chance = random.Random(framework)
    crashes = chance.sample(range(REQUEUES), CRASHES)
    await_resumption(job, 0)
    for attempt in range(REQUEUES):
        time.sleep(chance.uniform(0, 3))
        crashed_node = chance.choice(["n1", "n2"]) if attempt in crashes else None
        requeue(job, crashed_node)
        resumed = await_resumption(job, attempt + 1)
        print(f"attempt {resumed.attempt}: step {resumed.step}, crashed: {crashed_node}")
        check_resumption(job, resumed, crashed_node)
    assert resumed.step >= REQUEUES, "the job has hardly got anywhere"
