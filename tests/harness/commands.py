"""Running programs and looking at the machine. Every wait has a deadline."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("MAYFLY_BINARY", REPOSITORY / "target/debug/mayfly")).absolute()
ORDINARY_UID = 65534 if os.geteuid() == 0 else os.geteuid()
COMMAND_TIMEOUT_S = 90


def clean_environment(**changes):
    """This process's environment, less whatever would attach to an instance or a job."""
    surrounding = ("MAYFLY_", "SLURM_", "LD_PRELOAD")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(surrounding)}
    return kept | {name: str(value) for name, value in changes.items()}


def run(*command, status=0, env=None, input=None, timeout=COMMAND_TIMEOUT_S, text=True, **options):
    """Runs a command and returns its `CompletedProcess`, with both outputs captured.

    The exit status must be `status`, unless that is None. `env` adds to `clean_environment`.
    """
    words = [str(word) for word in command]
    process = subprocess.Popen(
        words,
        env=clean_environment(**(env or {})),
        stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=text,
        start_new_session=True,
        **options,
    )
    try:
        stdout, stderr = process.communicate(input, timeout)
    except BaseException as error:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if isinstance(error, subprocess.TimeoutExpired):
            error.add_note(f"stdout: {error.stdout}\nstderr: {error.stderr}")
        raise
    if status is not None and process.returncode != status:
        raise AssertionError(
            f"{shlex.join(words)} exited with {process.returncode}, not {status}\n{stdout}{stderr}"
        )
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def compile_c(source, output, *flags):
    """Builds `output` from C source, given as text or as a `Path`, and returns `output`."""
    text = source.read_text() if isinstance(source, Path) else source
    warnings = ["-Wall", "-Werror", "-Wno-unused-result"]
    compiler = ["gcc", "-O1", "-D_GNU_SOURCE", "-pthread", *warnings]
    run(*compiler, "-o", output, "-xc", "-", "-xnone", *flags, input=text)
    return output


def as_ordinary_user(uid=ORDINARY_UID):
    """The words to put before a command so that it does not run as root."""
    if uid == os.geteuid():
        return []
    identity = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    return [*identity, "env", "--unset=XDG_RUNTIME_DIR", "HOME=/nonexistent"]


def with_huge_pages(allowed):
    """The words that start a command with transparent huge pages allowed, or off."""
    disable = 41  # PR_SET_THP_DISABLE
    setting = f"import ctypes, os, sys; ctypes.CDLL(None).prctl({disable}, {1 - allowed}, 0, 0, 0)"
    return [sys.executable, "-c", f"{setting}; os.execvp(sys.argv[1], sys.argv[1:])"]


def wait_until(condition, what, timeout=20):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s in vain for {what}")
        time.sleep(0.01)
    return value


def is_running(pid):
    """Whether the process exists and is no zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextlib.contextmanager
def small_tmpfs(path, size):
    """A new directory that holds only `size`, such as "4m". It needs root."""
    path.mkdir()
    run("mount", "-t", "tmpfs", "-o", f"size={size},mode=1777", "small", path)
    try:
        yield path
    finally:
        run("umount", "--lazy", path)


def mounts_under(directory):
    """The mount points at or below a directory."""
    points = (line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines())
    return [point for point in points if Path(point).is_relative_to(directory)]


def undocumented(document, page):
    """The field names in a JSON document that a page of docs/ does not have in backquotes."""

    def fields(value):
        if isinstance(value, dict):
            return {*value, *fields(list(value.values()))}
        return set().union(*map(fields, value)) if isinstance(value, list) else set()

    quoted = re.findall("`([^`\n]+)`", (REPOSITORY / "docs" / page).read_text())
    return fields(document) - set(re.findall(r"\w+", " ".join(quoted)))
