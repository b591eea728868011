"""The main jobs on each supported Slurm, and what differs between them."""

import pytest

from harness.slurm import (
    EXAMPLES,
    NODES,
    SAVE,
    SLURMS,
    WRITE,
    WRITE_AND_WAIT,
    Cluster,
    assert_saved,
    run_without_admin,
    wait_until,
)

pytestmark = pytest.mark.needs_root


@pytest.fixture(scope="module", params=SLURMS)
def lab(mayfly, request):
    gpus = ["GresTypes=gpu", "NodeName=DEFAULT Gres=gpu:4"]
    cluster = Cluster(mayfly, *gpus, slurm=request.param)
    assert request.param in cluster.run("sinfo", "--version").stdout
    yield cluster
    cluster.close()


def test_both_routes_save_at_the_end_and_at_a_cancel(cluster):
    ending = [cluster.submit(WRITE, SAVE), cluster.submit(run_without_admin(WRITE))]
    waiting = [cluster.submit(WRITE_AND_WAIT, SAVE)]
    waiting.append(cluster.submit(run_without_admin(WRITE_AND_WAIT)))
    for job in waiting:
        job.await_output("written")
        job.cancel()
    for job in ending:
        assert_saved(job.wait())
    for job in waiting:
        assert_saved(job.wait("CANCELLED"))


def test_each_element_of_a_sweep_has_its_own_destination(cluster):
    job = cluster.submit(EXAMPLES / "sweep.sbatch").wait()
    runs = job.directory / f"runs/sweep-{job.id}"
    saved = {path.parent.name: path.read_text().split() for path in runs.glob("*/numbers")}
    assert saved == {"1": ["1"], "2": ["1", "2"], "3": ["1", "2", "3"]}
    assert len(list(job.directory.glob("mayfly-*.json"))) == 3


def test_a_job_that_a_step_has_submitted_is_known_by_its_script(cluster):
    for node in NODES:
        (cluster.switches / f"no-epilog-{node}").touch()
    directory = cluster.new_dir()
    (directory / "hooks").write_text(f"#!/bin/sh\n{WRITE}")
    (directory / "plain").write_text(
        f"#!/bin/sh\n{run_without_admin(WRITE)}".replace(" out ", " 2 ")
    )
    inner = ["sbatch", "--wait", "-N3", "-n3"]
    cluster.run("srun", "-n1", *inner, SAVE, "hooks", user="ada", cwd=directory)
    cluster.run("srun", "-n1", *inner, "plain", user="ada", cwd=directory)
    for name in ("out", "2"):
        wait_until(lambda: len(list(directory.glob(f"{name}/n*"))) == 3, name, 30)  # noqa: B023
    for switch in cluster.switches.iterdir():
        switch.unlink()
    cluster.submit("true").wait()


def test_the_jobs_options_for_steps_do_not_reach_the_daemons(cluster):
    own = "export SLURM_EXACT=1 SLURM_EXCLUSIVE=1 SRUN_OUTPUT=/dev/null SRUN_LABEL=1"
    script = f"{own}\n{run_without_admin(f'unset SLURM_EXCLUSIVE SLURM_EXACT; {WRITE}')}"
    assert_saved(cluster.submit(script, "--gpus=7").wait())


def test_a_heterogeneous_job_is_refused_by_name(cluster):
    parts = "#SBATCH -N1 {}\n#SBATCH hetjob\n#SBATCH -N2\n{}"
    for options, script in [("-C mayfly", "true"), ("", run_without_admin("true"))]:
        job = cluster.submit(parts.format(options, script))
        wait_until(lambda: "heterogeneous job cannot" in job.output(), "the reason", 60)  # noqa: B023
