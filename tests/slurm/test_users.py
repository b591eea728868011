"""The hooks run as root on shared nodes, and give no user what belongs to another."""

import os
import secrets

import pytest

from harness.slurm import (
    NODES,
    SAVE,
    WRITE,
    WRITE_AND_WAIT,
    assert_saved,
    wait_until,
)

pytestmark = pytest.mark.needs_root


def test_two_users_on_the_same_nodes_cannot_reach_each_other(cluster):
    cluster.configure('ports = "27000-27001"\n')
    ada = cluster.submit(WRITE_AND_WAIT, SAVE)
    ada.await_output("written")
    # With a job between them, both try the same port first.
    cluster.submit("true")
    look = f"""
        srun sh -c 'ls -A "$MAYFLY_MOUNT"; cd /run/mayfly/{ada.id}/user
            ls mount instance /mnt/mayfly-job-{ada.id}-*/user 2>&1
            SLURM_JOB_ID={ada.id} mayfly status --name job-{ada.id} 2>&1; true'; {WRITE}"""
    bob = cluster.submit(look, SAVE, user="bob").wait()
    assert bob.output().count("Permission denied") == 3 * len(NODES), bob.output()
    assert bob.output().count("you have no instance") == len(NODES)
    assert "ckpt" not in bob.output()
    ada.cancel()
    assert_saved(ada.wait("CANCELLED"))
    assert_saved(bob)


def test_root_follows_no_link_that_a_user_plants(cluster):
    precious = cluster.directory / "precious"
    precious.mkdir()
    (precious / "file").touch()
    script = f"""
        for folder in /run/mayfly/$SLURM_JOB_ID /mnt/mayfly-job-$SLURM_JOB_ID-*; do
            mv $folder/user $folder/moved 2>/dev/null && echo moved
            ln -s {precious} $folder/user/link; mkdir -p $folder/user/a/b; chmod 0 $folder/user/a
        done
        ln -sf {precious}/file mayfly-$SLURM_JOB_ID.json"""
    job = cluster.submit(script, "-N1", "-C", "mayfly").wait()
    assert job.output() == ""
    assert (precious / "file").read_text() == ""


def test_s3_keys_come_from_a_file_of_the_users(cluster):
    directory, keys = cluster.new_dir(), ("tests", secrets.token_hex(16))
    server = [f"MINIO_ROOT_USER={keys[0]}", f"MINIO_ROOT_PASSWORD={keys[1]}", "MINIO_BROWSER=off"]
    server += ["MINIO_UPDATE=off", "minio", "server", "--address", "login:9000", "/dev/shm/s3"]
    # It ends with the cluster, whose network leads nowhere else.
    cluster.run("sh", "-c", 'setsid --fork env "$@" >/dev/null 2>&1', "sh", *server)
    curl = [
        "curl",
        "--silent",
        "--fail",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "--user",
        ":".join(keys),
    ]
    curl += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    bucket = "http://login:9000/runs"
    wait_until(
        lambda: cluster.run(*curl, "-XPUT", bucket, status=None).returncode == 0, "MinIO", 60
    )
    cluster.run(*curl, "-XPUT", "--data-binary", "pixels", f"{bucket}/in/a")
    (directory / "keys").write_text(
        f"[default]\naws_access_key_id = {keys[0]}\naws_secret_access_key = {keys[1]}\n"
        "endpoint_url = http://login:9000\n"
    )
    (directory / "keys").chmod(0o600)

    comment = "--comment=mayfly --s3-credentials keys --stage-in s3://runs/in data"
    refused = cluster.submit("true", comment, cwd=directory).wait("FAILED")
    assert "keys" in refused.result()["error"] and "Permission denied" in refused.result()["error"]
    os.chown(directory / "keys", 5001, 5001)
    cluster.submit(WRITE, f"{comment} --stage-out . s3://runs/out", cwd=directory).wait()
    saved = [cluster.run(*curl, f"{bucket}/out/{key}").stdout for key in ("data/a", "ckpt/n3")]
    assert saved == ["pixels", "n3\n"]
