"""The route into Slurm that needs no admin: the daemons are a step of the job."""

import pytest

from harness.slurm import (
    EXAMPLES,
    NODES,
    WRITE,
    WRITE_AND_WAIT,
    assert_saved,
    run_without_admin,
)

pytestmark = pytest.mark.needs_root


def test_up_and_down_without_an_admin(cluster):
    job = cluster.submit(EXAMPLES / "steps-no-admin.sbatch").wait()
    assert (job.directory / "hosts.txt").read_text() == "n1\nn2\nn3\n"


def test_a_step_holds_up_no_task_and_shows_no_secret(cluster):
    script = """
        srun hostname | wc -l
        tr '\\0' ' ' < $(dirname $(grep -ls ^mayfly-keeper /proc/[0-9]*/comm))/cmdline; echo
        tr '\\0' ' ' < $(dirname $(grep -ls ^mayfly-daemon /proc/[0-9]*/comm))/cmdline; echo
        mayfly status | awk '$2 == "up" { print $3 }'; mkdir "$MAYFLY_MOUNT/ckpt" """
    job = cluster.submit(run_without_admin(script, "--interface eth0"), "-n24").wait()
    assert job.output().splitlines()[:6] == [
        "24",
        f"{cluster.bin}/mayfly keep ",
        "mayfly serve ",
        *NODES,
    ]


def test_without_an_admin_a_warning_and_a_cancel_stage_out(cluster):
    heedless = cluster.submit(run_without_admin(f"trap : USR1; {WRITE_AND_WAIT}"))
    heedless.await_output("written")
    heedless.cancel("--batch", "--signal=USR1")
    heedless.await_output("stage-out ckpt")
    assert_saved(heedless)

    up = 'mayfly up --scratch /mnt --stage-out ckpt out; eval "$(mayfly env)"'
    no_exec = run_without_admin(WRITE_AND_WAIT).removeprefix("exec ") + "\necho after"
    stubborn = run_without_admin(f"{WRITE}; trap '' TERM; echo written; sleep 300")
    scripts = [f"{up}; {WRITE_AND_WAIT}", no_exec, stubborn]
    jobs = [heedless, *map(cluster.submit, scripts)]
    for job in jobs:
        job.await_output("written")
    for job in jobs:
        job.cancel()
    for job in jobs:
        assert_saved(job.wait("CANCELLED"))
