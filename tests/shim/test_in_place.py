"""Folders that are served at their own paths, however a program names them.

Where a test must tell the view from the real folder, it uses a dataset: only the view is read-only.
"""

import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import Instance, as_ordinary_user, compile_c, run
from harness.files import error_of, names, read, write
from harness.fronts import NEEDS_FUSE
from harness.sandbox import OWN_FAILURE, script
from harness.trees import WatchedSource, contents

ACCESS = ["preload", pytest.param("both", marks=NEEDS_FUSE)]
NO_S3 = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
}
STATIC_COPY = r"""
    #include <stdio.h>
    #include <unistd.h>
    int main(int count, char **words) {
        char here[4096];
        FILE *from = fopen(words[1], "r"), *to = from ? fopen(words[2], "w") : NULL;
        for (int byte; to && (byte = getc(from)) != EOF;) putc(byte, to);
        printf("%s %d\n", getcwd(here, sizeof here), getuid());
        return !to || fclose(to);
    }"""


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("top")
    for directory in ("lustre/data/inner", "lustre/data/cache", "lustre/run/fixed", "home/data"):
        (top / directory).mkdir(parents=True)
    for name in ("lustre/data/inner/file", "lustre/run/fixed/file", "lustre/one", "home/data/file"):
        write(top / name, name.encode())
    links = {
        "home/scratch": top / "lustre",
        "home/relative": "../lustre/data",
        "home/chain": "relative/inner",
        "home/file": "chain/file",
        "home/loop": "loop",
        "lustre/data/out": "../../home/data",
        "lustre/run/absolute": top / "home/file",
    }
    for name, target in links.items():
        (top / name).symlink_to(target)
    return top


@pytest.fixture(scope="module", params=ACCESS)
def served(request, mayfly, top):
    datasets = ["home/scratch/data", "lustre/data/inner", "lustre/run/fixed", "lustre/one"]
    options = [word for path in datasets for word in ("--dataset", top / path)]
    options += ["--buffer", top / "lustre/run", "--buffer", top / "lustre/data/cache"]
    with Instance(*options, access=request.param) as instance:
        yield instance


@pytest.fixture
def agent(served, top):
    agent = served.agent(1)
    agent(os.chdir, top / "home")
    yield agent
    agent.exit()


def is_view(path, **keywords):
    return error_of(os.utime, path, **keywords) == "EROFS"


@pytest.mark.parametrize(
    "path",
    [
        "{top}/lustre/data/inner/file",
        "/{top}//lustre/./data/inner/file",
        "{top}/home/../lustre/data/inner/file",
        "{top}/lustre/data/../data/inner/file",
        "{top}/lustre/run/../data/cache/../inner/file",
        "{top}/home/scratch/data/inner/file",
        "{top}/lustre/run/absolute",
        "../lustre/data/inner/file",
        "relative/inner/file",
        "chain/../inner/file",
        "file",
        "/proc/self/cwd/file",
        "/proc/self/root{top}/home/file",
    ],
)
def test_every_way_leads_into_the_view(agent, top, path):
    path, real = path.format(top=top), top / "lustre/data/inner/file"
    assert agent(read, path) == b"lustre/data/inner/file"
    assert agent(is_view, path)
    assert agent(error_of, write, path) == "EROFS"
    assert agent(os.path.samefile, path, real)
    assert agent(lambda: os.readlink(f"/proc/self/fd/{os.open(path, os.O_RDONLY)}")) == str(real)


def test_what_only_resembles_a_view_is_left_alone(agent, top):
    for path in ("data/file", top / "lustre/data/out/file", top / "lustre/data/..", "scratch"):
        assert not agent(is_view, path), path
    assert not agent(is_view, "relative", follow_symlinks=False)
    assert agent(os.readlink, "relative") == "../lustre/data"
    assert agent(error_of, os.stat, "loop/data") == "ELOOP"
    assert agent(names, top / "lustre/data/..") == ["data", "one", "run"]


def test_a_walk_by_descriptors_enters_the_view(agent, top):
    parent = agent(os.open, top / "lustre", os.O_RDONLY)
    assert agent(is_view, "one", dir_fd=parent, follow_symlinks=False)
    data = agent(os.open, "data", os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent)
    assert agent(is_view, "inner/file", dir_fd=data)


def test_one_view_lies_in_another(served, agent, top):
    assert agent(is_view, top / "lustre/run/fixed/file")
    assert agent(names, top / "lustre/data") == ["cache", "inner", "out"]
    agent(write, "relative/cache/index", b"made")
    served.drain()
    assert read(top / "lustre/data/cache/index") == b"made"
    assert contents(top / "lustre/run/fixed") == {"file": b"lustre/run/fixed/file"}


@pytest.mark.parametrize("start", ["lustre/data/inner", "home/chain"])
def test_a_view_is_the_working_directory(served, top, start):
    words = "pwd -P; readlink /proc/self/cwd; ! touch file 2>/dev/null; cd ../..; pwd -P"
    for command in (words, f"cd {top / start}; env -i sh -ec '{words}'"):
        printed = served.exec("sh", "-ec", command.replace("cd ..", "cd -P .."), cwd=top / start)
        assert printed.stdout.split() == [*[f"{top}/lustre/data/inner"] * 2, f"{top}/lustre"]


def test_a_script_and_a_program_that_the_job_has_just_made_run(served, top):
    words = """mkdir made; cd made; printf '#!/bin/sh\\necho $0' > script; chmod +x script
        ./script; $PWD/script; cp /bin/readlink .; ./readlink /proc/self/exe
        echo 'int seven() { return 7; }' | gcc -shared -xc -o libseven.so -
        echo 'int seven(); int main() { return seven(); }' > main.c
        gcc main.c -L. -lseven -Wl,-rpath,$PWD; ./a.out || echo $?; cd ..; rm -r made"""
    printed = served.exec("sh", "-ec", words, cwd=top / "lustre/run").stdout.split()
    assert printed == [
        "./script",
        *(f"{top}/lustre/run/made/{it}" for it in ("script", "readlink")),
        "7",
    ]


def test_output_that_was_opened_on_the_real_folder_stays_there(served, top):
    output = top / "lustre/run/job.out"
    job = "echo one; echo two >> /dev/stdout; echo three"
    run("sh", "-c", f'"$@" >> {output}', "sh", *served.prefix(), "sh", "-c", job)
    assert "conflict" not in served.drain().stderr
    assert read(output) == b"one\ntwo\nthree\n"
    output.unlink()


def test_two_jobs_on_a_node_use_the_same_folder(up, tmp_path):
    write(tmp_path / "old", b"old")
    jobs = [up("--buffer", tmp_path, nodes=1) for _ in range(2)]
    for number, job in enumerate(jobs):
        job.exec("sh", "-ec", f"mkdir -p runs/{number}; cp old runs/{number}/new", cwd=tmp_path)
    for job in jobs:
        job.down()
    assert contents(tmp_path) == dict.fromkeys(["old", "runs/0/new", "runs/1/new"], b"old")


@pytest.fixture
def static_copy(public_path):
    return compile_c(STATIC_COPY, public_path / "static-copy", "-static")


@pytest.mark.needs_root
def test_with_fuse_a_static_program_has_the_same_view(up, public_path, static_copy):
    source = public_path / "run"
    instance = up("--buffer", source, access="both")
    words = f"""mkdir -p run/new; cd run/new; exec 3> open; echo fresh >&3
        {static_copy} {source}/new/open ../copy; cat ../copy"""
    printed = instance.exec("sh", "-ec", words, cwd=public_path).stdout
    assert printed == f"{source}/new 0\nfresh\n"
    assert str(source) not in Path("/proc/self/mounts").read_text()
    assert "conflict" not in instance.down().stderr
    assert contents(source) == {"new/open": b"fresh\n", "copy": b"fresh\n"}


@pytest.mark.needs_root
def test_a_static_program_with_no_privilege_has_the_same_view(up, public_path, static_copy):
    source = public_path / "data"
    source.mkdir()
    write(source / "file", b"old")
    instance = up("--dataset", source, access="both")
    no_privilege = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    spawn = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
    copy = [*no_privilege, sys.executable, "-c", spawn, static_copy, source / "file"]
    assert instance.exec(*copy, public_path / "copy", cwd=source).stdout == f"{source} 0\n"
    instance.exec(*copy, source / "refused", status=1)


def test_without_fuse_a_static_program_has_the_real_folder_and_loses_nothing(box, static_copy):
    run(*as_ordinary_user(), "sh", "-c", "mkdir run; echo old > run/old", cwd=box.work)
    words = f"cd run; ls; {static_copy} old copy; echo new > new"
    printed = box("run", "--access", "preload", "--buffer", "run", *script(words)).stdout
    assert printed.split()[:2] == ["old", f"{box.work}/run"]
    assert contents(box.work / "run") == {"old": b"old\n", "copy": b"old\n", "new": b"new\n"}


def test_a_report_that_the_job_itself_asks_for_reaches_the_real_folder(box):
    down = f"echo 1 > file; {box.words[-1]} down --report report.json"
    box("run", "--access", "preload", "--buffer", ".", *script(down))
    assert names(box.work) == ["file", "report.json"]


def test_an_environment_runs_from_the_pool_and_is_read_once(up, tmp_path):
    source = WatchedSource(tmp_path)
    run("/usr/bin/python3", "-m", "venv", "--copies", "--without-pip", source.path)
    [packages] = source.path.glob("lib/*/site-packages")
    shutil.copytree(Path(pytest.__file__).parents[1] / "pluggy", packages / "pluggy")
    instance = up("--dataset", source.path, nodes=4, env=source.environment)
    program = "import os, sys, pluggy; print(sys.prefix, os.access(pluggy.__file__, os.W_OK))"
    for node in range(4):
        words = f". {source.path}/bin/activate; python -c '{program}'"
        printed = instance.exec("sh", "-ec", words, node=node).stdout
        assert printed == f"{source.path} False\n"
    bytes_read = Counter()
    for operation in source.operations("read"):
        bytes_read[operation.path] += operation.bytes
    assert {f"{source.path}/bin/python", f"{packages}/pluggy/_hooks.py"} <= set(bytes_read)
    assert bytes_read == {path: os.path.getsize(path) for path in bytes_read}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--dataset . --buffer .", "both a --dataset and a --buffer"),
        ("--buffer . --dataset a --buffer a/b", "leave one of the three out"),
        ("--buffer s3://bucket/run", "give a PATH"),
        ("--buffer . --access fuse", "only the shim"),
        ("--buffer ..", "lies in it"),
        ("--dataset /", "lies in it"),
        ("--dataset missing", "cannot read the source"),
        ("--buffer /etc/passwd", "is a file"),
        ("--buffer /etc/run7", "cannot write"),
        ("--stage-in . .in-place/x", "is kept for"),
    ],
)
def test_what_cannot_be_served_in_place_is_refused(box, options, cause):
    refused = box("run", *options.split(), "--", "true", env=NO_S3, status=OWN_FAILURE)
    assert cause in refused.stderr
