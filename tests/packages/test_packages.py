"""The packages of scripts/package, installed outside the checkout. They hold the tests' build."""

import gzip
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import REPOSITORY, compile_c, run

PACKAGE = REPOSITORY / "scripts/package"
# scripts/test puts this beside the tests' Python.
SYSROOT = Path(sys.prefix) / "glibc/2.28/x86_64-conda-linux-gnu/sysroot"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The four files, by their suffixes."""
    options = ["--profile", "dev", "--sysroot", SYSROOT, "--output", tmp_path_factory.mktemp("out")]
    # There are no examples, but asking for them gives each dependency the features that it has in
    # the tests' build, so cargo compiles none of them again.
    made = run(PACKAGE, *options, "--", "--examples", timeout=540).stdout.splitlines()
    return {Path(file).suffix: Path(file) for file in made}


@pytest.fixture(scope="module")
def unpacked(packages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("opt")
    run("tar", "xzf", packages[".gz"], "--strip-components=1", "-C", directory)
    return directory


def test_the_deb_installs_and_runs_the_training_job(packages, tmp_path):
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", f"--log={tmp_path}/log", "--force-not-root,depends,bad-path"]
    run(*dpkg, "--install", packages[".deb"])
    assert (root / "usr/share/doc/mayfly/docs/../slurm/examples/torchrun.sbatch").is_file()
    examples = root / "usr/share/doc/mayfly/examples"
    run(sys.executable, examples / "make_images.py", tmp_path / "images", "--count", 200)

    start = ["--nodes", 4, "--access", "preload", "--mount", tmp_path / "bb"]
    stage = ["--stage-in", "images", "data", "--stage-out", "ckpt", "results"]
    train = [sys.executable, examples / "train.py", tmp_path / "bb"]
    ran = run(root / "usr/bin/mayfly", "run", *start, *stage, "--", *train, cwd=tmp_path)
    assert re.search(r"epoch 2: \d+ of 200 right", ran.stdout)
    assert {path.name for path in (tmp_path / "results").iterdir()} == {"epoch-1.pt", "epoch-2.pt"}

    run(*dpkg, "--purge", "mayfly")
    assert not (root / "usr").exists()


@pytest.mark.needs_root
def test_the_rpm_runs_a_job_on_a_machine_with_only_glibc_2_28(packages, tmp_path):
    root = tmp_path / "root"
    for directory in ["lib64", "proc", "dev/shm", "tmp", "images"]:
        (root / directory).mkdir(parents=True)
    for library in [*SYSROOT.glob("lib64/*.so.[0-9]"), Path(sys.prefix) / "lib/libgcc_s.so.1"]:
        shutil.copy(library, root / "lib64")
    run("rpm", "--root", root, "--install", "--nodeps", packages[".rpm"])
    old = [f"--sysroot={SYSROOT}", f"-B{SYSROOT}/usr/lib64", f"-L{SYSROOT}/usr/lib64"]
    compile_c(REPOSITORY / "tests/programs/job.c", root / "job", *old)
    content = random.Random(1).randbytes(3 << 20)
    (root / "images/input").write_bytes(content)

    enter = """touch "$0/dev/null" && mount --bind /dev/null "$0/dev/null" &&
        mount --bind /proc "$0/proc" && exec chroot "$0" "$@" """
    job = "run --nodes 2 --access preload --stage-in images data --stage-out ckpt results -- /job"
    ran = run("unshare", "--mount", "sh", "-c", enter, root, "/usr/bin/mayfly", *job.split())
    assert ran.stdout == "2.28\n"
    assert (root / "results/output").read_bytes() == content


def test_pip_installs_the_wheel_and_it_runs_the_training_job(packages, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    tools = {"PATH": f"{tmp_path}/env/bin:/usr/bin:/bin"}
    run("pip", "install", "--no-index", packages[".whl"], env=tools, cwd=tmp_path)
    examples = tmp_path / "env/share/doc/mayfly/examples"
    run(sys.executable, examples / "make_images.py", tmp_path / "images", "--count", 100)
    stage = ["--stage-in", "images", "data", "--stage-out", "ckpt", "results", "--mount", "bb"]
    train = [sys.executable, examples / "train.py", tmp_path / "bb"]
    run("mayfly", "run", "--nodes", 2, *stage, "--", *train, env=tools, cwd=tmp_path)
    assert (tmp_path / "results/epoch-2.pt").is_file()


def test_all_three_hold_the_pages_the_completions_and_the_hooks(packages):
    listings = [
        run("tar", "tf", packages[".gz"]),
        run("dpkg-deb", "--contents", packages[".deb"]),
        run("rpm", "--query", "--list", "--package", packages[".rpm"]),
    ]
    wanted = ["bin/mayfly", "man1/mayfly-slurm-init.1.gz", "completions/mayfly", "slurm/epilog"]
    for listing in listings:
        assert [name for name in wanted if f"/{name}\n" not in listing.stdout] == []


def test_every_command_has_a_man_page_with_its_example(unpacked):
    listed = run(unpacked / "bin/mayfly", "--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    commands = set(re.findall(r"^  (\S+)", listed, re.MULTILINE)) - {"help"}
    assert {"run", "top", "doctor"} <= commands
    for command in commands:
        page = gzip.decompress((unpacked / f"share/man/man1/mayfly-{command}.1.gz").read_bytes())
        assert b"mayfly" in page.split(b".SH EXAMPLES")[1], command


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("mayfly s", "slurm stage-in stage-out status"),
        ("mayfly run --rep", "--report"),
        ("mayfly slurm i", "init"),
    ],
)
def test_bash_completes_what_is_public(unpacked, words, offered):
    script = f"""source {unpacked}/share/bash-completion/completions/mayfly
        COMP_WORDS=({words}) && COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _mayfly mayfly "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}" """
    assert sorted(run("bash", "-c", script).stdout.split()) == offered.split()


def test_a_binary_that_needs_a_newer_glibc_is_refused(tmp_path):
    refused = run(PACKAGE, "--binary", shutil.which("ls"), "--output", tmp_path / "out", status=1)
    assert "must do with 2.28" in refused.stderr
    assert not (tmp_path / "out").exists()
