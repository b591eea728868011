"""Programs in containers, whose images have none of the machine's folders."""

import re
import shutil
from pathlib import Path

import pytest

from harness import run
from harness.containers import make_image
from harness.files import read, write

SCRIPT = 'cat {0}/data/in > {0}/results/out; cat {0}/data/in > "$MAYFLY_MOUNT/copy"'


@pytest.fixture
def image(tmp_path):
    return make_image(tmp_path / "image")


@pytest.fixture
def job(up, tmp_path):
    for name in ("data", "results"):
        (tmp_path / name).mkdir()
    write(tmp_path / "data/in", b"sample")
    return up("--dataset", tmp_path / "data", "--buffer", tmp_path / "results")


def assert_served(job, ended, tmp_path):
    assert not re.search("ld.so|WARNING", ended.stderr), ended.stderr
    assert job.agent(1)(read, "copy") == b"sample"
    assert job.agent(1)(read, f".in-place{tmp_path}/results/out") == b"sample"
    job.down()
    assert read(tmp_path / "results/out") == b"sample"


@pytest.mark.parametrize("option", ["--no-init", "--cleanenv", "--containall"])
def test_apptainer_needs_no_binds(job, image, tmp_path, option):
    (tmp_path / "own").mkdir()
    write(tmp_path / "own/file", b"the user's bind")
    words = ["apptainer", "exec", "--userns", option, image, "sh", "-ec"]
    script = SCRIPT.format(tmp_path) + "; cat /home/file"
    ended = job.exec(*words, script, env={"APPTAINER_BIND": f"{tmp_path}/own:/home"})
    assert ended.stdout == "the user's bind"
    assert_served(job, ended, tmp_path)


def test_one_command_attaches_bubblewrap(job, image, tmp_path):
    words = ["bwrap", "--unshare-all", "--bind", image, "/", "--proc", "/proc", "--dev", "/dev"]
    words += ["--clearenv", "--setenv", "PATH", "/bin", "--", "sh", "-ec", SCRIPT.format(tmp_path)]
    assert_served(job, job.mayfly("container", "--", *words), tmp_path)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("podman --remote run IMAGE", "--remote run --volume={0}:{0} .* --env=LD_PRELOAD=.* IMAGE"),
        ("ch-run IMAGE -- true", "--write-fake --bind={0}:{0} .* --set-env=LD_PRELOAD=.* IMAGE --"),
        ("srun --container-image=IMAGE", "--container-mounts={0}:{0},.* --container-env=MAYFLY_"),
    ],
)
def test_other_runtimes_are_given_their_options(instance, tmp_path, words, expected):
    runtime, *arguments = words.split()
    shutil.copy("/bin/echo", tmp_path / runtime)
    printed = instance.mayfly("container", "--", tmp_path / runtime, *arguments).stdout
    own = Path(instance.exec("printenv", "MAYFLY_NODE_DIR").stdout.strip()).parent
    assert re.match(expected.format(own), printed), printed


def test_an_unknown_runtime_is_told_what_it_needs(instance):
    refusal = instance.mayfly("container", "--", "runc", "run", status=125).stderr
    assert str(instance.scratch) in refusal and "MAYFLY_NODE_DIR=" in refusal


@pytest.mark.parametrize("access", ["preload", "both"])
def test_an_image_with_musl_gets_fuse_or_a_message(up, image, tmp_path, access):
    source = '#include <stdio.h>\nint main(int n, char **words) { return !fopen(words[1], "r"); }'
    run("musl-gcc", "-xc", "-", "-o", image / "bin/open", input=source)
    shutil.copy("/lib/ld-musl-x86_64.so.1", image / "lib")
    instance = up(access=access, nodes=1)
    instance.shell("touch file")
    words = ["bwrap", "--bind", image, "/", "--bind", instance.mount, instance.mount, "--"]
    words += ["/bin/open", instance.mount / "file"]
    ended = instance.mayfly("container", "--", *words, status=int(access == "preload"))
    message = f"is not glibc, so the shim cannot show it {instance.mount};"
    assert message in ended.stderr if access == "preload" else ended.stderr == ""
