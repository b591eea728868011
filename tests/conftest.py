"""The fixtures that the end-to-end tests share. Run the tests with scripts/test."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness.instance")

from harness import BINARY, REPOSITORY, Instance, as_ordinary_user, run, wait_until  # noqa: E402
from harness.fronts import NEEDS_FUSE  # noqa: E402
from harness.sandbox import Sandbox  # noqa: E402
from harness.slurm import NODES, Cluster  # noqa: E402

pytest_plugins = ["harness.s3_fixtures"]


def pytest_configure():
    # `python` and the other tools of the tests' environment are found without activating it.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.umask(0o022)
    # nohup and a shell's `&` ignore these, and the commands that tests send them to would too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def own_state_dir(tmp_path_factory):
    """Keeps the logs of the jobs that tests make fail out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel workers end together."""
    longest = [
        "test_workloads",
        "test_slurm",
        "test_conformance",
        "test_packages",
        "test_benchmark",
    ]
    places = {name: place for place, name in enumerate(longest)}
    items.sort(key=lambda item: places.get(item.path.stem, len(longest)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"CI skips nothing: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def mayfly():
    """The path of the built command."""
    assert BINARY.is_file(), f"{BINARY} is missing: run `cargo build`, or set MAYFLY_BINARY"
    return BINARY


@pytest.fixture(scope="session")
def speed():
    """The path of the built benchmark."""
    build = ["cargo", "build", "--locked", "--workspace", "--bench=speed", "--message-format=json"]
    messages = map(json.loads, run(*build, cwd=REPOSITORY, timeout=600).stdout.splitlines())
    built = {it["target"]["name"]: it["executable"] for it in messages if "executable" in it}
    return built["speed"]


@pytest.fixture(scope="session")
def public_mayfly(mayfly):
    """A copy of the command that every user can run, wherever the checkout is."""
    with tempfile.TemporaryDirectory(prefix="mayfly-test-") as directory:
        os.chmod(directory, 0o755)
        yield Path(shutil.copy(mayfly, directory))


@pytest.fixture(scope="session")
def ordinary_mayfly(public_mayfly):
    """The words that run the command as an ordinary user; `Instance` takes them as `mayfly`."""
    return [*as_ordinary_user(), public_mayfly]


@pytest.fixture
def public_path():
    """Like `tmp_path`, but open to every user."""
    with tempfile.TemporaryDirectory(prefix="mayfly-test-") as directory:
        os.chmod(directory, 0o1777)
        yield Path(directory).resolve()


@pytest.fixture
def up(mayfly):
    """Starts instances, with the arguments of `Instance`, that end with the test."""
    with contextlib.ExitStack() as instances:
        yield lambda *options, **keywords: instances.enter_context(Instance(*options, **keywords))


@pytest.fixture
def instance(up):
    """A new instance of two nodes, used through the shim."""
    return up()


@pytest.fixture(scope="module")
def shared(mayfly):
    """Like `instance`, but one for all the tests of a file."""
    with Instance() as instance:
        yield instance


@pytest.fixture(scope="module", params=["preload", pytest.param("both", marks=NEEDS_FUSE)])
def either(request, mayfly):
    """Like `shared`, with the shim alone and then with FUSE beside it."""
    with Instance(access=request.param) as instance:
        yield instance


@pytest.fixture
def outsider(either):
    """An agent whose working directory is outside."""
    agent = either.agent()
    agent(os.chdir, "/")
    yield agent
    agent.exit()


@pytest.fixture
def box(ordinary_mayfly, public_path):
    """The command, run by an ordinary user. The test must leave nothing behind."""
    sandbox = Sandbox(ordinary_mayfly, public_path)
    yield sandbox
    try:
        wait_until(lambda: not sandbox.leftovers(), "the end of every instance", 5)
    finally:
        sandbox.close()


@pytest.fixture(scope="module")
def lab(mayfly):
    cluster = Cluster(mayfly)
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(lab):
    yield lab
    lab.reset()
    assert lab.leftovers() == []


@pytest.fixture
def slow_source(cluster):
    """A directory that every node reads at a crawl."""
    data, slow = cluster.new_dir(), cluster.new_dir()
    (data / "big").write_bytes(os.urandom(64 << 20))
    for node in NODES:
        cluster.run("bindfs", "--read-rate=100k", data, slow, host=node)
    yield slow
    for node in NODES:
        cluster.run("umount", "--force", "--lazy", slow, host=node)
