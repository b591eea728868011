"""A real three-node Slurm cluster (scripts/slurm-lab) with Mayfly's hooks, and its jobs."""

import json
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import commands
from harness.commands import REPOSITORY, run

# The Debian suite that has each, if it is not the machine's own. scripts/test unpacks them.
SLURMS = {"22.05": None, "24.11": "trixie", "26.05": "sid"}
NEWEST = "26.05"
NODES = ("n1", "n2", "n3")
EXAMPLES = REPOSITORY / "slurm/examples"
SETTINGS = 'deadline = "3s"\nbarrier_deadline = "8s"\n'
SAVE = "--comment=mayfly --stage-out ckpt out"
# Each node writes a file into ckpt.
WRITE = (
    """srun sh -c 'mkdir -p "$MAYFLY_MOUNT/ckpt"; hostname > "$MAYFLY_MOUNT/ckpt/$(hostname)"'"""
)
WRITE_AND_WAIT = f"{WRITE}; echo written; sleep 300"
# The login host's /proc also shows the nodes' processes, which have a second id there.
# A killed PyTorch leaves OpenMP's files.
LEFTOVERS = r"""
    find /mnt /dev/shm /run/mayfly -mindepth 1 ! -name '__KMP_*' 2>/dev/null
    grep mayfly /proc/mounts | grep fuse
    find /sys/fs/cgroup -path '*/mayfly/job-*' -prune
    grep -ls '^Name:\smayfly' /proc/[0-9]*/status | xargs -r grep -ls '^NSpid:\s[0-9]*$'
    true"""


def wait_until(condition, what, timeout):
    """Asks seldom, since each question starts several programs."""
    return commands.wait_until(lambda: condition() or time.sleep(0.2), what, timeout)


def run_without_admin(script, options=""):
    """A batch script that runs `script` under `mayfly run`."""
    start = f"--scratch /mnt --stage-out ckpt out {options}"
    return f"exec mayfly run {start} -- bash -ec {shlex.quote(script)}"


def assert_saved(job):
    saved = {path.name: path.read_text() for path in job.directory.glob("out/*")}
    assert saved == {node: f"{node}\n" for node in NODES}, job.output()


class Cluster:
    """The site's own hooks call Mayfly's, unless a file in `switches` says otherwise."""

    def __init__(self, mayfly, *settings, slurm=NEWEST, capacity='capacity = "1G"\n'):
        self.directory = Path(tempfile.mkdtemp(prefix="slurm-lab-")).resolve()
        self.directory.chmod(0o755)
        self.home, self.site, self.switches, self.bin, self.tmp = (
            self.directory / name for name in ("home", "site", "switches", "bin", "tmp")
        )
        self.slurm_conf = self.directory / "state/slurm.conf"
        for directory in (self.switches, self.bin, self.tmp):
            directory.mkdir()
        self.tmp.chmod(0o1777)
        (self.directory / "tools").symlink_to(sys.prefix)
        self.tools = self.directory / "state/tools/bin"
        self.script("torchrun", f'exec {self.tools}/python -m torch.distributed.run "$@"')
        shutil.copy(mayfly, self.bin / "mayfly")

        printed = run(self.bin / "mayfly", "slurm", "init", self.site, "--scratch", "/mnt").stdout
        self._settings = (self.site / "site.toml").read_text() + SETTINGS + capacity
        self.configure()
        lines = [self._wrap(line) for line in printed.splitlines() if not line.startswith("#")]
        if suite := SLURMS[slurm]:
            (self.directory / "slurm").symlink_to(Path(sys.prefix) / "debian" / suite)
        self.lab("up", "KillWait=9", *lines, *settings)

    def script(self, name, text):
        (self.bin / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.bin / name).chmod(0o755)
        return self.bin / name

    def _wrap(self, line):
        key, hook = line.split("=")
        if key not in ("Prolog", "Epilog"):
            return line
        skip = f"[ -e {self.switches}/no-{key.lower()}-$SLURMD_NODENAME ] && exit 0"
        log = f"{self.directory}/state/log/hooks"
        return f"{key}={self.script(key, f'{skip}; {hook} 2>>{log}')}"

    def configure(self, more="", scratch="/mnt"):
        settings = self._settings.replace('"/mnt"', json.dumps(scratch))
        (self.site / "site.toml").write_text(settings + more)

    def lab(self, *arguments, **options):
        return run(REPOSITORY / "scripts/slurm-lab", self.directory, *arguments, **options)

    def run(self, *command, user="root", host="login", cwd=None, path=None, **options):
        path = "PATH=" + (path or f"{self.bin}:/usr/bin:/usr/sbin:/bin:{self.tools}")
        setting = ["env", f"--chdir={cwd or self.home}", path, f"TMPDIR={self.tmp}"]
        return self.lab("exec", user, host, *setting, *command, **options)

    def new_dir(self, user="ada"):
        directory = Path(tempfile.mkdtemp(dir=self.home))
        self.run("chown", f"{user}:", directory)
        directory.chmod(0o755)
        return directory

    def submit(self, script, *options, user="ada", cwd=None, arguments=(), path=None):
        """Submits a script, given as text or as a `Path`. Text gets three nodes by default."""
        cwd = cwd or self.new_dir(user)
        text = (
            script.read_text()
            if isinstance(script, Path)
            else f"#!/bin/bash -e\n#SBATCH -N3\n{script}"
        )
        words = [
            "sbatch",
            "--parsable",
            *options,
            *(
                [self.script("job", text.removeprefix("#!/bin/bash")), *arguments]
                if arguments
                else []
            ),
        ]
        submitted = self.run(*words, input=text, user=user, cwd=cwd, path=path)
        return Job(self, int(submitted.stdout), cwd)

    def leftovers(self, nodes=NODES):
        found = [self.run("sh", "-c", LEFTOVERS, host=node).stdout.split() for node in nodes]
        return sum(found, []) + [path.name for path in self.tmp.glob("mayfly*")]

    def system_log(self):
        """What all hosts have sent to /dev/log."""
        return (self.directory / "state/log/system").read_text()

    def states(self):
        return self.run("sinfo", "--noheader", "--Node", "--format=%T").stdout.split()

    def await_idle(self):
        wait_until(lambda: self.states() == ["idle"] * len(NODES), "the nodes to be idle", 60)

    def crash(self, node):
        self.lab("crash", node)
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=crashed")

    def boot(self, node):
        self.lab("boot", node)
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", status=None)

    def reset(self):
        """Undoes what a test may have changed, and ends its jobs."""
        self.configure()
        for switch in self.switches.iterdir():
            switch.unlink()
        self.run("scancel", "--partition=all")
        self.await_idle()

    def close(self):
        self.lab("down")
        shutil.rmtree(self.directory)


class Job:
    def __init__(self, cluster, job_id, directory):
        self.cluster, self.id, self.directory = cluster, job_id, directory

    def output(self):
        return "".join(path.read_text() for path in sorted(self.directory.glob("slurm-*.out")))

    def result(self):
        return json.loads((self.directory / f"mayfly-{self.id}.json").read_text())

    def states(self):
        """The state of the job, or of each element of an array."""
        words = ["squeue", "--noheader", "--array", "--states=all", "--format=%T", f"-j{self.id}"]
        return set(self.cluster.run(*words).stdout.split())

    def await_output(self, text):
        def has_come():
            assert not self.states() & {"FAILED", "COMPLETED"} or text in self.output(), (
                self.output()
            )
            return text in self.output()

        wait_until(has_come, f"job {self.id} to print {text!r}", 60)

    def wait(self, state="COMPLETED", timeout=100):
        """Waits until the job and its epilogs have ended, in `state`."""
        busy = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING"}
        wait_until(lambda: not self.states() & busy, f"job {self.id}", timeout)
        assert self.states() == {state}, self.output()
        return self

    def cancel(self, *options):
        self.cluster.run("scancel", *options, self.id)
