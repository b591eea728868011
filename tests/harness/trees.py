"""Trees to stage, ways to compare them, and a source that tells how it was used."""

import hashlib
import os
import shutil
import signal
import stat
from collections import namedtuple

from harness.commands import REPOSITORY, compile_c
from harness.files import CHUNK, noise, write

Operation = namedtuple("Operation", "pid kind bytes path")


def make_awkward_tree(top):
    """A bit of everything that a copy can get wrong."""
    top = os.fsencode(top)
    for directory in (b"empty", b"a/b/c", b"read-only", b"new\nline"):
        os.makedirs(top + b"/" + directory)
    files = {
        b"nothing": b"",
        b"-": b"dash",
        b"not \xff utf-8": b"odd",
        b"back\\slash": b"odd",
        b"new\nline/" + b"n" * 255: b"long",
        b"a/b/c/deep": noise(110_000),
        b"a/one-chunk": noise(CHUNK),
        b"a/large": noise(9 * CHUNK + 17),
        b"read-only/secret": b"secret",
    }
    for name, data in files.items():
        write(top + b"/" + name, data)
    for name, size in ((b"sparse", 200 * CHUNK), (b"small-sparse", CHUNK // 2)):
        with open(top + b"/" + name, "wb") as file:
            file.truncate(size)
            file.seek(size // 2)
            file.write(b"island")
    for old, new in ((b"a/large", b"link"), (b"-", b"a/dash"), (b"-", b"a/b/dash")):
        os.link(top + b"/" + old, top + b"/" + new)
    for target, name in ((b"a/b", b"inward"), (b"/etc", b"outward"), (b"no\xfe", b"dangling")):
        os.symlink(target, top + b"/" + name)
    for name, mode in ((b"read-only/secret", 0o400), (b"read-only", 0o555), (b"a/large", 0o751)):
        os.chmod(top + b"/" + name, mode)
    for number, path in enumerate(walk(top)):
        time_ns = 1_234_567_890_123_456_789 + number
        os.utime(path, ns=(time_ns, time_ns), follow_symlinks=False)


def make_files(top, count, size, directories=1):
    """Returns the contents, by relative path."""
    files = {f"{n % directories}/{n}": noise(size, seed=n) for n in range(count)}
    for directory in range(directories):
        os.makedirs(f"{top}/{directory}")
    for name, data in files.items():
        write(f"{top}/{name}", data)
    return files


def walk(top):
    yield top
    if stat.S_ISDIR(os.lstat(top).st_mode):
        for name in sorted(os.listdir(top)):
            yield from walk(os.path.join(top, name))


def describe(top, hard_links=True):
    """All that a copy must keep, by relative path."""
    top, found, first_names = os.fsencode(top), {}, {}
    for path in walk(top):
        name, status = path[len(top) :], os.lstat(path)
        content = None
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                content = status.st_size, hashlib.file_digest(file, "sha1").hexdigest()
        first_name = first_names.setdefault(status.st_ino, name) if hard_links else None
        found[name] = stat.filemode(status.st_mode), status.st_mtime_ns, content, first_name
    return found


def contents(top):
    """The bytes of each file, by relative path."""
    found = {}
    for directory, _, names in os.walk(top):
        for name in names:
            with open(os.path.join(directory, name), "rb") as file:
                found[os.path.relpath(file.name, top)] = file.read()
    return found


def lose_node(instance, rank):
    node = instance.status()["nodes"][rank]
    os.kill(node["pid"], signal.SIGSTOP)
    shutil.rmtree(node["scratch"])
    os.kill(node["pid"], signal.SIGKILL)


class WatchedSource:
    """A directory whose every use by a process with `environment` is logged, and may be slowed."""

    def __init__(self, directory, microseconds=0):
        self.path = directory / "source"
        self.path.mkdir()
        self._log = directory / "operations"
        self._log.touch()
        layer = REPOSITORY / "benches/slow_source.c"
        self.environment = {
            "LD_PRELOAD": compile_c(layer, directory / "slow_source.so", "-shared", "-fPIC"),
            "SLOW_SOURCE": self.path,
            "SLOW_SOURCE_MICROSECONDS": microseconds,
            "SLOW_SOURCE_LOG": self._log,
        }

    def operations(self, kind=None):
        lines = (line.split(" ", 3) for line in self._log.read_text().splitlines())
        found = (Operation(int(pid), kind, int(size), path) for pid, kind, size, path in lines)
        return [operation for operation in found if kind in (None, operation.kind)]

    def bytes_read(self):
        return sum(operation.bytes for operation in self.operations("read"))
