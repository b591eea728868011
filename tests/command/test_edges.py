"""The edges of an instance: its mount point, its scratch, and the places that transfers name."""

import os
import stat

import pytest

from harness import as_ordinary_user, compile_c, run
from harness.files import names, read, write
from harness.trees import contents

FRONTS = ["preload", pytest.param("fuse", marks=pytest.mark.needs_root)]
WITHOUT_SHIM = ["env", "MAYFLY_NODE_DIR="]


@pytest.fixture
def job(mayfly, tmp_path):
    """`mayfly run` in `tmp_path`, with its mount and scratch there."""

    def start(*words, access="preload", **options):
        places = ["--access", access, "--mount", "bb", "--scratch", "scratch"]
        return run(mayfly, "run", *places, *words, cwd=tmp_path, **options)

    return start


@pytest.mark.needs_root
@pytest.mark.parametrize("existed", [False, True])
def test_what_root_writes_beneath_the_mount_fails_the_job(job, tmp_path, existed):
    if existed:
        (tmp_path / "bb").mkdir()
    words = ["--no-summary", "--stage-out", ".", "saved", "--", *WITHOUT_SHIM, "touch", "bb/result"]
    complaint = job(*words, status=125).stderr
    assert "beneath the mount point" in complaint and "result" in complaint
    assert names(tmp_path / "bb") == ["result"]
    assert stat.S_IMODE((tmp_path / "bb").stat().st_mode) == 0o755


@pytest.mark.needs_root
def test_a_write_beneath_fuse_fails_the_job(mayfly, tmp_path):
    """A working directory from before the mount stays beneath it."""
    (tmp_path / "bb").mkdir()
    words = ["run", "--access", "fuse", "--mount", ".", "--", "touch", "result"]
    assert "result" in run(mayfly, *words, cwd=tmp_path / "bb", status=125).stderr


def test_a_mount_directory_that_existed_takes_no_writes(ordinary_mayfly, public_path):
    mount = public_path / "bb"
    run(*as_ordinary_user(), "mkdir", "--mode=750", mount)
    words = ["run", "--access", "preload", "--mount", mount, "--", *WITHOUT_SHIM, "touch"]
    refusal = run(*ordinary_mayfly, *words, mount / "result", cwd=public_path, status=1).stderr
    assert "Permission denied" in refusal
    assert (names(mount), stat.S_IMODE(mount.stat().st_mode)) == ([], 0o750)


@pytest.mark.parametrize("access", ["preload", pytest.param("auto", marks=pytest.mark.needs_root)])
def test_the_summary_names_programs_that_saw_no_mount(job, tmp_path, access):
    for name in ("one", "two"):
        compile_c("int main() { return 0; }", tmp_path / name, "-static")
    write(tmp_path / "script", f"#!{tmp_path}/two\n".encode())
    write(tmp_path / "plain", b"true\n")
    for name in ("script", "plain"):
        (tmp_path / name).chmod(0o755)
    summary = job("--", "sh", "-c", "./one; ./one; ./script; ./plain; ls", access=access).stderr
    lines = [line for line in summary.splitlines() if "cannot load the shim," in line]
    listed = [line.rpartition(": ")[2] for line in lines]
    assert listed == ([f"./one, {tmp_path}/two"] if access == "preload" else [])


@pytest.mark.parametrize("access", FRONTS)
@pytest.mark.parametrize("way", ["--stage-in", "--dataset"])
def test_the_mount_and_scratch_are_left_out_of_a_source(job, tmp_path, way, access):
    files = {"train.py": b"x", "scratch/theirs": b"y", "sub/bb/same-name": b"z"}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, data)
    script = "cd $MAYFLY_MOUNT/code; test ! -e bb; find . -mindepth 1"
    found = job("--nodes", 2, way, ".", "code", "--", "sh", "-ec", script, access=access).stdout
    assert sorted(found.split()) == [
        f"./{it}" for it in sorted([*files, "scratch", "sub", "sub/bb"])
    ]


@pytest.mark.parametrize("way", ["--stage-out", "--drain"])
@pytest.mark.parametrize("place", ["bb/out", "to-mount/out", "own/out", "own/../../own", "to-own"])
def test_a_destination_that_would_vanish_is_refused_at_the_start(job, tmp_path, way, place):
    name = f"paths-{os.getpid()}"
    (tmp_path / "to-mount").symlink_to("bb")
    (tmp_path / "own").symlink_to(f"scratch/mayfly-{os.geteuid()}-{name}+node0")
    (tmp_path / "to-own").symlink_to("own/deep")
    refusal = job("--name", name, way, "out", place, "--", "touch", "ran", status=125).stderr
    assert "is inside" in refusal
    assert names(tmp_path) == ["own", "to-mount", "to-own"]


def test_a_destination_beside_the_scratch_directories_lasts(job, tmp_path):
    job("--stage-out", ".", "scratch/saved", "--", "sh", "-c", "echo 1 >bb/result")
    assert contents(tmp_path / "scratch") == {"saved/result": b"1\n"}


def test_a_destination_is_where_its_path_leads_for_the_user(job, mayfly, tmp_path):
    script = f"mkdir bb/out; cd bb/out; echo 1 >x; {mayfly} stage-out out ../../first"
    job("--stage-out", "out", "/proc/self/cwd/second", "--", "sh", "-ec", script)
    assert contents(tmp_path) == {"first/x": b"1\n", "second/x": b"1\n"}


@pytest.mark.parametrize("access", FRONTS)
def test_a_stage_out_on_request_stays_out_of_the_instance(up, tmp_path, access):
    instance = up(access=access)
    instance.shell("echo 1 >result")
    directory = os.path.dirname(instance.exec("printenv", "MAYFLY_NODE_DIR").stdout)
    scratches = [node["scratch"] for node in instance.status()["nodes"]]
    for number, place in enumerate([instance.mount, instance.mount_on(1), directory, *scratches]):
        (tmp_path / str(number)).symlink_to(place)
        for words in (
            ["stage-out", "result", f"{place}/copy"],
            ["stage-out", "result", tmp_path / f"{number}/new/copy"],
            ["stage-out", "result", tmp_path / "copy", "--manifest", f"{place}/sums"],
            ["stage-in", place, "copy"],
        ):
            assert "is inside" in instance.mayfly(*words, status=1).stderr, words
    instance.shell("mkdir mount; echo 2 >mount/inner")
    assert "would land in" in instance.mayfly("stage-out", ".", instance.directory, status=1).stderr


def test_a_destination_that_has_become_a_link_into_the_mount_fails(up, tmp_path):
    instance = up("--stage-out", "out", tmp_path / "saved")
    instance.shell("mkdir out; echo 1 >out/result")
    (tmp_path / "saved").symlink_to(instance.mount)
    assert "is inside the mount" in instance.down(status=1).stderr
    (tmp_path / "saved").unlink()
    instance.down()
    assert read(tmp_path / "saved/result") == b"1\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--stage-out a out --stage-out b out", "both go to"),
        ("--drain a out --stage-out b here/out", "both go to"),
        ("--stage-out a file --stage-out b file", "both go to"),
        ("--stage-out a out --manifest out", "manifest would replace"),
        ("--stage-out . file", "is a folder"),
        ("--stage-in here in --drain in file", "is a folder"),
        ("--stage-out a file/out", "Not a directory"),
        ("--stage-out a /proc/new/out", "cannot write to the destination"),
        ("--drain a /sys/new", "cannot write to the destination"),
        ("--stage-out a /dev/null", "neither a file nor a folder"),
        (f"--stage-out a new/{'n' * 256}", "longer than"),
        ("--stage-out a s3:/bucket/run", "two slashes"),
        ("--drain a s3:bucket", "two slashes"),
        ("--dataset s3//bucket a", "two slashes"),
        ("--stage-out s3://bucket/run a", "the order is"),
        ("--stage-out a out --manifest s3://bucket/sums", "cannot be in S3"),
    ],
)
def test_a_transfer_that_cannot_work_is_refused_at_the_start(job, tmp_path, words, complaint):
    write(tmp_path / "file", b"kept")
    (tmp_path / "here").symlink_to(".")
    assert complaint in job(*words.split(), "--", "touch", "ran", status=125).stderr
    assert names(tmp_path) == ["file", "here"]


def test_directories_share_a_destination_unless_a_file_is_in_both(up, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    shared = ["--stage-out", "a", out, "--stage-out", "b", out, "--stage-out", "c", out / "sub"]
    instance = up(*shared)
    instance.shell("mkdir -p a/sub b/sub c; echo a >a/sub/x; echo b >b/sub/y; echo c >c/x")
    assert "c/x and a/sub/x would become the same file" in instance.down(status=1).stderr
    instance.shell("mv c/x c/z")
    instance.down()
    assert contents(out) == {"sub/x": b"a\n", "sub/y": b"b\n", "sub/z": b"c\n"}


@pytest.mark.needs_root
def test_the_hooks_keep_the_same_edges(cluster):
    inside = "--comment=mayfly --stage-out . /run/mayfly/$SLURM_JOB_ID/user/out"
    assert "is inside" in cluster.submit("true", inside).wait("FAILED").output()

    source = "#include <fcntl.h>\nint main(int n, char **it) { return creat(it[1], 0600) < 0; }"
    program = compile_c(source, cluster.bin / "static", "-static")
    script = f"""srun -N1 -wn2 sh -c '{program} "$MAYFLY_MOUNT/result"'"""
    comment = "--comment=mayfly --access preload --stage-out . out"
    refused = cluster.submit(script, comment).wait("FAILED").result()
    assert any(str(program) in line for line in refused["summary"])
    stray = cluster.submit(script, comment, user="root").wait().result()
    assert stray["state"] == "failed" and "beneath the mount point" in stray["error"]
