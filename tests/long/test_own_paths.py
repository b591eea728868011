"""A job with fixed paths is requeued three times, and ends as it does without Mayfly."""

import shlex
import shutil
from pathlib import Path

import pytest

from harness.files import noise
from harness.slurm import wait_until

pytestmark = [pytest.mark.long, pytest.mark.needs_root, pytest.mark.timeout(1800)]

REQUEUES = 3
ATTEMPT_S = 300
PROGRAM = Path(__file__).with_name("fixed_paths_job.py")
LAUNCHERS = {
    "trainer": "srun -N1 -n1 {tools}/python",
    "distributed_checkpoint": "srun sh -c 'exec torchrun --nnodes=2 --node-rank=$SLURM_NODEID "
    '--master-addr=n1 --master-port=$((23000 + ${{SLURM_RESTART_COUNT:-0}})) "$@"\' sh',
}


def submit(cluster, framework, route):
    directory = cluster.new_dir()
    shutil.copy(PROGRAM, directory)
    data, output = directory / "data", directory / "run7"
    data.mkdir()
    for number in range(256):
        (data / f"{number:03}").write_bytes(noise(8, number))
    launcher = LAUNCHERS[framework].format(tools=cluster.tools)
    command = f"{launcher} {PROGRAM.name} {framework} {data} {output}"
    line = f"--dataset {data} --buffer {output}"
    options = ["--requeue", "--open-mode=append", "--nodes=2", "--nodelist=n1,n2"]
    if route == "hooks":
        options.append(f"--comment=mayfly {line}")
    elif route == "no admin":
        command = f"exec mayfly run --scratch /mnt {line} -- bash -ec {shlex.quote(command)}"
    variables = f"HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 REQUEUES={REQUEUES if route else 0}"
    return cluster.submit(f"export {variables}\n{command}", *options, cwd=directory)


def result(job):
    """The files that the job has left, and its weights."""
    output = job.wait(timeout=ATTEMPT_S).directory / "run7"
    names = sorted(str(path.relative_to(output)) for path in output.rglob("*"))
    return names, (output / "weights").read_bytes()


@pytest.fixture(scope="module", params=LAUNCHERS)
def direct(request, lab):
    return request.param, result(submit(lab, request.param, None))


@pytest.mark.parametrize("route", ["hooks", "no admin"])
def test_a_requeued_job_ends_with_the_same_weights_and_files(cluster, direct, route):
    framework, (names, weights) = direct
    job = submit(cluster, framework, route)
    for attempt in range(REQUEUES):

        def is_waiting(line=f"waiting in attempt {attempt}"):
            assert job.states() <= {"PENDING", "CONFIGURING", "RUNNING"}, job.output()
            return line in job.output()

        wait_until(is_waiting, f"attempt {attempt}", ATTEMPT_S)
        cluster.run("scontrol", "requeue", job.id)
        wait_until(lambda: job.states() == {"PENDING"}, "the requeue", ATTEMPT_S)
        cluster.await_idle()
        # Slurm would wait two minutes, for the last attempt's credential to expire.
        cluster.run("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")
    found_names, found_weights = result(job)
    resumed = {int(line.split()[2]) for line in job.output().splitlines() if "resumed at" in line}
    assert resumed == {0, 2, 6, 8}, job.output()
    assert found_names == names and found_weights == weights, job.output()
