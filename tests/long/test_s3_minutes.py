"""S3 that is down, silent or slow for minutes. The cases wait side by side."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Instance
from harness.files import CHUNK, noise, read, write
from harness.s3 import Bucket, Line

OUTAGE_S = 150
TIMEOUT_S = 500


def ride_out(state, line, bucket):
    """A dataset is read, and a drain fed, while the line is in `state`."""
    huge, result = noise(64 * CHUNK), noise(9 * CHUNK, seed=1)
    bucket.put("set/huge", huge)
    ways = ["--dataset", f"{bucket.url}/set", "in", "--drain", "out", f"{bucket.url}/out"]
    with Instance("--capacity", "24M", *ways, env=bucket.environment) as instance:
        node = instance.agent(1)
        line.state = state
        instance.shell("mkdir out")
        node(write, "out/result", result)
        reading = node.start(read, "in/huge")
        waiting = not reading.is_done(within=OUTAGE_S)
        line.state = "up"
        assert waiting and reading.result(TIMEOUT_S) == huge
        instance.mayfly("drain", "--wait", timeout=TIMEOUT_S)
        assert bucket.get("out/result") == result


def crawl(size, line, bucket):
    """One request takes over two minutes, and is sent only once."""
    data = noise(size)
    with Instance() as instance:
        instance.agent()(write, "result", data)
        line.bytes_per_second, began = size / OUTAGE_S, time.monotonic()
        copy = ["stage-out", "result", f"{bucket.url}/result"]
        instance.mayfly(*copy, env=bucket.environment, timeout=TIMEOUT_S)
        assert time.monotonic() - began > 120
        assert bucket.get("result") == data
        assert line.bytes_sent < 1.1 * size


@pytest.mark.timeout(2 * TIMEOUT_S)
def test_minutes_of_trouble_cost_only_time(mayfly, minio, no_settings_of_the_user):
    cases = [(ride_out, "down"), (ride_out, "silent"), (crawl, 16 * CHUNK), (crawl, 6 * CHUNK)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(cases)) as pool:
        lines = [stack.enter_context(contextlib.closing(Line(minio.port))) for _ in cases]
        running = [
            pool.submit(case, argument, line, Bucket(minio, line.port))
            for (case, argument), line in zip(cases, lines, strict=True)
        ]
        for case in running:
            case.result()
