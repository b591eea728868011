"""S3 that goes away for seconds, or stops knowing the job's keys. Minutes are in long/."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import clean_environment, run, wait_until
from harness.files import CHUNK, names, noise, read, write


def test_reads_and_copies_wait_for_a_server_that_is_down(up, distant, line):
    huge, keys = noise(24 * CHUNK), distant.environment
    distant.put("set/huge", huge)
    instance = up("--capacity", "8M", "--deadline", "3s", "--dataset", distant.url, "in", env=keys)
    reader, looker = instance.agent(0), instance.agent(1)
    reader(write, "result", b"result")
    line.state = "down"
    with ThreadPoolExecutor() as pool:
        copy = pool.submit(instance.mayfly, "stage-out", "result", f"{distant.url}/out", env=keys)
        reading = reader.start(read, "in/set/huge")
        looking = looker.start(os.path.exists, "in/set/missing")
        waiting = not reading.is_done(within=15) and not looking.is_done() and not copy.done()
        line.state = "up"
        assert waiting
        assert "S3 is not available" in copy.result().stderr
    assert (reading.result(), looking.result(), distant.get("out")) == (huge, False, b"result")


def test_a_copy_that_waits_says_why(instance, relayed, relay):
    instance.agent()(write, "result", b"result")
    until = time.monotonic() + 12
    relay.refuse = lambda request: request.method == "PUT" and time.monotonic() < until
    copy = instance.mayfly("stage-out", "result", f"{relayed.url}/out", env=relayed.environment)
    assert "waiting for S3" in copy.stderr
    assert relayed.get("out") == b"result"


def test_a_server_that_is_down_at_the_start_is_named(mayfly, distant, line):
    line.state = "down"
    words = ["run", "--stage-out", ".", distant.url, "--", "true"]
    refusal = run(mayfly, *words, env=distant.environment, status=125).stderr
    assert f"no answer from http://127.0.0.1:{line.port}" in refusal


def test_a_cancelled_copy_stops_asking(mayfly, instance, relayed, relay):
    relayed.put("set/[1-20]", b"sample")
    relay.refuse = lambda request: "list-type" not in request.target and "/set/" in request.target
    words = [mayfly, "stage-in", "--name", instance.name, f"{relayed.url}/set", "in"]
    with subprocess.Popen(words, env=clean_environment(**relayed.environment)) as copy:
        wait_until(lambda: len(relay.requests) > 60, "repeated requests")
        copy.kill()

    def is_quiet():
        before = len(relay.requests)
        time.sleep(6)
        return len(relay.requests) == before

    wait_until(is_quiet, "the requests to end")


@pytest.mark.parametrize("access", ["preload", pytest.param("fuse", marks=pytest.mark.needs_root)])
def test_a_program_that_waits_for_the_server_can_be_killed(up, distant, line, access):
    distant.put("huge", noise(24 * CHUNK))
    ways = ["--capacity", "8M", "--dataset", f"{distant.url}/huge", "huge"]
    instance = up(*ways, "--dataset", distant.url, "in", access=access, env=distant.environment)
    nodes = [instance.agent(), instance.agent()]
    line.state = "down"
    try:
        calls = [nodes[0].start(os.stat, "in/sample"), nodes[1].start(read, "huge")]
        assert not any(call.is_done(within=1) for call in calls)
        for node in nodes:
            node.process.kill()
            node.process.wait(20)
    finally:
        line.state = "up"
    assert instance.agent()(read, "huge") == noise(24 * CHUNK)


def test_keys_that_are_renewed_during_the_job_are_used(up, minio, bucket, tmp_path):
    huge = noise(24 * CHUNK)
    bucket.put("set/huge", huge)
    bucket.write_keys(tmp_path / "keys")
    ways = ["--dataset", f"{bucket.url}/set", "in", "--drain", "out", f"{bucket.url}/out"]
    instance = up("--capacity", "8M", "--s3-credentials", tmp_path / "keys", *ways)
    node = instance.agent(1)
    assert node(names, "in") == ["huge"]
    minio.change_keys()
    instance.shell("mkdir out; for n in 1 2 3 4; do echo $n >out/$n; done")
    reading = node.start(read, "in/huge")
    waiting = not reading.is_done(within=2)
    bucket.write_keys(tmp_path / "keys")
    assert waiting and reading.result() == huge
    instance.mayfly("drain", "--wait")
    assert [bucket.get(f"out/{n}") for n in range(1, 5)] == [b"1\n", b"2\n", b"3\n", b"4\n"]
    instance.down()


def test_down_takes_newer_keys_from_its_own_variables(up, minio, bucket):
    instance = up("--stage-out", "result", f"{bucket.url}/result", env=bucket.environment)
    instance.agent()(write, "result", b"result")
    minio.change_keys()
    assert "InvalidAccessKeyId" in instance.down(status=1).stderr
    instance.down(env=bucket.environment)
    assert bucket.get("result") == b"result"
