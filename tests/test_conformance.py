"""Other people's file-system checkers: pjdfstest, fsx and fio."""

import os
import re
import tempfile

import pytest

from harness.fronts import NEEDS_FUSE

FSX_OPERATIONS = int(os.environ.get("MAYFLY_FSX_OPERATIONS", 2000))
FSX_TIMEOUT_S = 100 + FSX_OPERATIONS // 50

each_front = pytest.mark.parametrize("access", ["preload", pytest.param("fuse", marks=NEEDS_FUSE)])

PJDFSTEST_SETTINGS = """
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}

[settings]
naptime = 0.012

[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"""

# The file spans three chunks, and so several nodes.
FSX_SETTINGS = """
flen = 3000000

[opsize]
max = 131072

[weights]
close_open = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""


def pjdfstest(instance, tmp_path):
    """Returns the names of the cases by their outcome, and all that was printed."""
    settings = tmp_path / "pjdfstest.toml"
    settings.write_text(PJDFSTEST_SETTINGS)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        options = ["-c", settings, "-p", instance.mount, "-s", elsewhere]
        printed = instance.exec("pjdfstest", *options, status=None, env={"NO_COLOR": 1}).stdout
    assert "Summary" in printed
    cases = {"ok": set(), "skipped": set(), "FAILED": set()}
    for name, outcome in re.findall(r"^(\S+) +(ok|skipped|FAILED)$", printed, re.MULTILINE):
        cases[outcome].add(name)
    return cases, printed


@pytest.mark.needs_root
def test_pjdfstest_through_fuse(up, tmp_path):
    cases, printed = pjdfstest(up("--allow-other", access="fuse"), tmp_path)
    assert cases["FAILED"] == set(), printed
    assert len(cases["ok"]) > 300


@pytest.mark.needs_root
def test_pjdfstest_through_the_shim(up, tmp_path):
    cases, printed = pjdfstest(up(), tmp_path)
    assert cases["FAILED"] == set(), printed
    assert len(cases["ok"]) > 300


@each_front
@pytest.mark.timeout(FSX_TIMEOUT_S + 20)
def test_fsx(up, tmp_path, access):
    instance = up(nodes=3, access=access)
    settings = tmp_path / "fsx.toml"
    settings.write_text(FSX_SETTINGS)
    options = ["-f", settings, "-N", FSX_OPERATIONS, "-S", 1, "-P", tmp_path]
    result = instance.exec("fsx", *options, instance.mount / "file", timeout=FSX_TIMEOUT_S)
    assert "A-OK" in result.stdout


@each_front
@pytest.mark.parametrize(
    "pattern",
    [
        "--ioengine=psync --rw=randwrite --bsrange=1k-256k --bs_unaligned",
        "--ioengine=psync --rw=write --bs=1m --direct=1",
        "--ioengine=mmap --rw=randwrite --bs=16k",
    ],
    ids=["unaligned", "direct", "mapped"],
)
def test_fio_verifies_on_the_writers_node_and_on_another(up, access, pattern):
    instance = up(access=access)
    fio = f"fio --name=job --numjobs=2 --size=16m --verify=crc32c --verify_state_save=0 {pattern}"
    for node, phase in enumerate(["--do_verify=1", "--verify_only"]):
        assert instance.shell(f"{fio} {phase}", node=node).count("err= 0") == 2
