"""Mayfly on an emulated aarch64 machine. `scripts/test arm arm_long` builds it."""

import os
import sys
import zipfile
from pathlib import Path

import pytest

from harness import BINARY, REPOSITORY, run

BUILD = REPOSITORY / "target/arm"
LAB = [REPOSITORY / "scripts/arm-lab", Path(sys.prefix) / "arm", "run"]
PYTEST = "python3 -m pytest -q --tb=short -n 2 --timeout 900 -p no:cacheprovider"
JOB = """
    mkdir /job && cd /job && mkdir data && head -c 3M /dev/urandom > data/file
    mayfly run --nodes 2 --dataset data --buffer results --stage-in data in -- sh -ec '
        mkdir results; tar cf results/data.tar data; cp "$MAYFLY_MOUNT/in/file" results'
    cmp data/file results/file && tar df results/data.tar && cd /checkout"""
# QEMU drops its translation of an instruction before a store changes it, and ignores `ic ivau`. So
# a second processor that runs the instruction just then brings the old one back, for all of them.
RACE = "tests/shim/test_patcher.py::test_patching_while_threads_run"
PATCHER = f"{PYTEST} tests/shim/test_patcher.py --deselect {RACE}; taskset 1 {PYTEST} -n 0 {RACE}"
pytestmark = pytest.mark.timeout(7200)


def on_arm(pages, script):
    size = {"4k": 4096, "64k": 65536}[pages]
    script = f"set -e; test $(getconf PAGESIZE) = {size}; {script}"
    print(run(*LAB, pages, BUILD / "mayfly", script, timeout=7000).stdout)


def test_quick_the_main_job_and_the_patcher():
    on_arm("4k", f"{JOB}; {PATCHER}")


def test_quick_the_packages_say_what_they_are():
    (deb,), (rpm,), (wheel,) = (BUILD.glob(f"packages/*.{it}") for it in ("deb", "rpm", "whl"))
    assert run("dpkg-deb", "--field", deb, "Architecture").stdout == "arm64\n"
    assert run("rpm", "--query", "--queryformat=%{ARCH}", "--package", rpm).stdout == "aarch64"
    assert wheel.name.endswith("-py3-none-manylinux_2_28_aarch64.whl")
    (command,) = (it for it in zipfile.Path(wheel).glob("*.data/scripts/mayfly"))
    assert command.read_bytes() == (BUILD / "mayfly").read_bytes()


def test_the_patcher_with_large_pages():
    on_arm("64k", f"{JOB}; {PATCHER}")


def test_the_behaviour_suite_with_large_pages():
    on_arm("64k", f"{PYTEST} tests/behaviour tests/fuse/test_shared_mappings.py")


@pytest.mark.needs_root
def test_nodes_of_both_kinds_share_an_instance(tmp_path):
    """Each maps the same file, and writes bytes that lie in one page of the larger kind."""
    node = """
        (umask 077; echo {secret} > secret); mkdir scratch
        mayfly daemon --name mixed-{secret} --rank {rank} --peers {peers} --scratch scratch \\
            --copies 2 --secret-file secret --access preload --deadline 120s | {{
            read -r ready
            mayfly exec --name mixed-{secret} -- python3 -c '{program}' {rank} && touch passed
            {end}
        }}
        test -e passed"""
    program = """if True:
        import mmap, os, random, sys, time
        os.chdir(os.environ["MAYFLY_MOUNT"]); rank = int(sys.argv[1])
        def meet(name):
            open(f"{name}-{rank}", "w").close()
            while not os.path.exists(f"{name}-{1 - rank}"): time.sleep(0.1)
        noise = lambda seed: random.Random(seed).randbytes(5 << 20)
        with open(f"large-{rank}", "wb") as file: file.write(noise(rank))
        shared = os.open("shared", os.O_RDWR | os.O_CREAT)
        os.ftruncate(shared, 1 << 17); meet("made")
        view = mmap.mmap(shared, 0); meet("mapped")
        view[5000 * rank : 5000 * rank + 5000] = bytes([65 + rank]) * 5000
        view.flush(); meet("written")
        assert view[:10001] == b"A" * 5000 + b"B" * 5000 + bytes(1)
        assert open(f"large-{1 - rank}", "rb").read() == noise(1 - rank); meet("checked")
    """
    common = {"secret": os.urandom(10).hex(), "program": program}
    stop = f"sleep 5; mayfly down --name mixed-{common['secret']} --discard"
    here = node.format(rank=0, peers="127.0.0.1:7000,127.0.0.1:7001", end=stop, **common)
    there = node.format(rank=1, peers="10.0.2.2:7000,10.0.2.15:7001", end="cat", **common)
    (tmp_path / "here").write_text(here)
    (tmp_path / "there").write_text(f"cd /tmp; {there}")
    both = 'ip link set lo up; "$@" "$(cat there)" & bash -e here; wait $!'
    variables = {"ARM_LAB_PORT": 7001, "PATH": f"{BINARY.parent}:{os.environ['PATH']}"}
    words = ["unshare", "--net", "bash", "-ec", both, "both", *LAB, "64k", BUILD / "mayfly"]
    run(*words, env=variables, cwd=tmp_path, timeout=600)
