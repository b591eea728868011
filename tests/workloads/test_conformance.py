"""Other people's file-system checkers: pjdfstest, fsx and fio."""

import os
import re
import tempfile

import pytest

from harness.fronts import NEEDS_FUSE

PJDFSTEST_TIMEOUT_S = 500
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

# The file spans two chunks.
FSX_SETTINGS = """
flen = 1500000

[opsize]
max = 32768

[weights]
close_open = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
"""


# docs/semantics.md gives the reason for each of these.
NEVER_RUN = r".*::erofs_.*|link::link_count_max"
CHANGE_USER = (
    r"\w+::(uid_gid_eq_euid_egid|affected_create_flags_only|affected_only_create_flags)"
    r"|\w+::(unchanged_ctime_fail(s|ed)|failed_chmod_unchanged_ctime)(::\w+)?"
    r"|utimensat::(nobody|utime_now_nobody|write_perm)"
)
BEYOND_THE_SHIM = rf"{CHANGE_USER}|(open|truncate)::etxtbsy|rmdir::ebusy"


@pytest.mark.needs_root
@pytest.mark.timeout(PJDFSTEST_TIMEOUT_S + 20)
@pytest.mark.parametrize(
    ("access", "options", "may_fail"),
    [("preload", [], BEYOND_THE_SHIM), ("fuse", ["--allow-other"], "")],
    ids=["preload", "fuse"],
)
def test_pjdfstest(up, tmp_path, access, options, may_fail):
    instance = up(*options, access=access)
    settings = tmp_path / "pjdfstest.toml"
    settings.write_text(PJDFSTEST_SETTINGS)
    plain = {"NO_COLOR": 1, "RUST_BACKTRACE": 0}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        command = ["pjdfstest", "-c", settings, "-p", instance.mount, "-s", elsewhere]
        result = instance.exec(*command, status=None, env=plain, timeout=PJDFSTEST_TIMEOUT_S)

    cases = re.findall(r"^(\S+) +(ok|skipped|FAILED)$", result.stdout, re.MULTILINE)
    assert f"{len(cases)} total" in result.stdout, result.stderr
    assert len(cases) > 300
    excused = {"ok": ".*", "skipped": NEVER_RUN, "FAILED": may_fail}
    unexcused = [name for name, outcome in cases if not re.fullmatch(excused[outcome], name)]
    assert unexcused == [], result.stdout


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
    fio = f"fio --name=job --numjobs=2 --size=6m --verify=crc32c --verify_state_save=0 {pattern}"
    for node, phase in enumerate(["--do_verify=1", "--verify_only"]):
        assert instance.shell(f"{fio} {phase}", node=node).count("err= 0") == 2
