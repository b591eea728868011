"""The command as an ordinary user runs it, in folders of its own."""

import json
import subprocess
from pathlib import Path

from harness.commands import clean_environment, mounts_under, run

OWN_FAILURE = 125


class Sandbox:
    """A folder that holds all that the command may create, so that a leak shows."""

    def __init__(self, mayfly, top):
        self.words = [str(word) for word in mayfly]
        self.work, self.runtime, self.temporary = (top / name for name in ("work", "run", "tmp"))
        for folder in (self.work, self.runtime, self.temporary):
            folder.mkdir()
            folder.chmod(0o1777)
        self.env = {"MAYFLY_RUNTIME_DIR": self.runtime, "TMPDIR": self.temporary}
        self.background = []

    def __call__(self, *arguments, env=None, **options):
        return run(*self.words, *arguments, env=self.env | (env or {}), cwd=self.work, **options)

    def start(self, *arguments, **options):
        process = subprocess.Popen(
            [*self.words, *map(str, arguments)],
            env=clean_environment(**self.env),
            cwd=self.work,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self.background.append(process)
        return process

    def status(self, name="default"):
        return json.loads(self("status", "--name", name, "--json").stdout)

    def processes(self):
        """The processes that were started here and still run."""
        mark = f"MAYFLY_RUNTIME_DIR={self.runtime}\0".encode()
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if mark in (entry / "environ").read_bytes():
                    found.append(int(entry.name))
            except OSError:
                continue
        return found

    def leftovers(self):
        files = [*self.runtime.iterdir(), *self.temporary.iterdir()]
        return files + self.processes() + mounts_under(self.work.parent)

    def close(self):
        for process in self.background:
            process.kill()
            process.communicate()
        for record in self.runtime.glob("*/instance.json"):
            self("down", "--discard", "--name", json.loads(record.read_text())["spec"]["name"])


def script(text):
    return ["--", "sh", "-ec", text]


def waiting_script(first=":"):
    """A command that does `first`, writes a checkpoint, prints its pid and waits."""
    checkpoint = 'mkdir "$MAYFLY_MOUNT/ckpt"; echo saved > "$MAYFLY_MOUNT/ckpt/last"'
    return script(f"{first}; {checkpoint}; echo $$; while :; do sleep 0.05; done")
