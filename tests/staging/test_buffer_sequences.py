"""Seeded operations on a buffer give what they give in a plain folder, and leave the same there.

The pool is small, so files are evicted on the way. `MAYFLY_SEEDS=FIRST..END` runs other seeds.
"""

import errno
import os
import shutil
import signal
import stat
import time
from random import Random

import pytest

from harness import wait_until
from harness.faults import check, daemon_pid
from harness.files import CHUNK, noise, read, write
from harness.trees import describe, walk

SEEDS = range(*map(int, os.environ.get("MAYFLY_SEEDS", "0..8").split("..")))
STEPS = 120
NAMES = "abcd"
SIZES = [0, 9, 5000, 300_000, CHUNK + 3]


def write_at(path, data, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def kind_and_size(path):
    status = os.lstat(path)
    return stat.filemode(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size


def save(path, data):
    write(f"{path}.tmp", data)
    os.rename(f"{path}.tmp", path)


def attempt(top, function, arguments):
    os.chdir(top)
    try:
        return function(*arguments)
    except OSError as error:
        # For a file that is renamed onto a directory above it, POSIX allows either.
        is_either = function is os.rename and error.errno == errno.EISDIR
        return "error", errno.ENOTEMPTY if is_either else error.errno


def pick_step(random, plain, sizes):
    there = [os.path.relpath(path, plain) for path in walk(plain)]
    directories = [path for path in there if os.path.isdir(plain / path)]
    new = os.path.normpath(f"{random.choice(directories)}/{random.choice(NAMES)}")
    old, other = (random.choice(there[1:] or [new]) for _ in range(2))
    data = noise(random.choice(sizes), random.randrange(1000))
    return random.choice(
        [
            (write, new, data),
            (write, old, data),
            (save, new, data),
            (append, old, data[:5000]),
            (write_at, old, data[:5000], random.choice(SIZES)),
            (os.truncate, old, random.choice(sizes)),
            (os.mkdir, new),
            (os.mkdir, new),
            (os.rmdir, old),
            (os.unlink, old),
            (os.rename, old, new),
            (os.rename, old, new),
            (os.rename, old, other),
            (os.symlink, "nowhere", new),
            (os.chmod, old, random.choice([0o700, 0o755])),
            (read, old),
            (read, old),
            (kind_and_size, new),
            (lambda path: sorted(os.listdir(path)), random.choice(directories)),
            (shutil.rmtree, old) if random.random() < 0.3 else (kind_and_size, old),
        ]
    )


def make_old_tree(random, top, depth=3):
    top.mkdir()
    for name in NAMES[: random.randint(2, 4)]:
        if depth > 1 and random.random() < 0.6:
            make_old_tree(random, top / name, depth - 1)
        else:
            write(top / name, noise(random.choice(SIZES), random.randrange(1000)))


def state(top, dir_modes=True):
    return {
        path: (mode if dir_modes or content is not None else "d", content)
        for path, (mode, _, content, _) in describe(top).items()
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_a_buffer_ends_as_a_plain_folder_does(up, tmp_path, monkeypatch, seed):
    random, source, plain = Random(seed), tmp_path / "source", tmp_path / "plain"
    monkeypatch.chdir("/")
    make_old_tree(random, source)
    shutil.copytree(source, plain)
    instance = up("--buffer", source, "--capacity", "3M", nodes=3)
    agents = [instance.agent(node) for node in range(3)]
    for step in range(STEPS):
        kill_is_ahead = seed % 4 == 3 and step <= STEPS // 2
        # A file that is empty when a daemon is killed counts as unfinished.
        function, *arguments = pick_step(random, plain, SIZES[kill_is_ahead:])
        expected = attempt(plain, function, arguments)
        found = random.choice(agents)(attempt, source, function, arguments)
        assert found == expected, (step, function.__name__, [str(it)[:30] for it in arguments])
        time.sleep(random.choice([0] * 20 + [0.3]))
        if random.random() < 0.04:
            instance.drain()
            # Directories get their modes from the last copy.
            assert state(source, dir_modes=False) == state(plain, dir_modes=False), step
        if kill_is_ahead and step == STEPS // 2:
            killed = daemon_pid(instance, rank := random.randrange(3))
            os.kill(killed, signal.SIGKILL)
            wait_until(lambda: daemon_pid(instance, rank) != killed, "the restart")  # noqa: B023
    if seed % 2:
        assert agents[0](state, source) == state(plain)
    check(instance)
    assert "conflict" not in instance.down().stderr
    assert state(source) == state(plain)
