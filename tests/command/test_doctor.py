"""`mayfly doctor`, on nodes and programs that have something wrong with them."""

import json
import shutil

import pytest

from harness import compile_c, run
from harness.fronts import NEEDS_FUSE


@pytest.fixture
def doctor(mayfly, tmp_path):
    """Returns each check's worst finding, as `level: text; remedy`."""
    (tmp_path / "scratch").mkdir()
    (tmp_path / "slurm.conf").write_text("PrologFlags=Alloc,DeferBatch\n")

    def doctor(*options, scratch="scratch", access="preload", before=()):
        start = ["--scratch", scratch, "--access", access, *options]
        env = {"SLURM_CONF": tmp_path / "slurm.conf"}
        ran = run(*before, mayfly, "doctor", "--json", *start, cwd=tmp_path, env=env, status=None)
        findings = json.loads(ran.stdout)["findings"]
        assert ran.returncode == any(it["level"] == "problem" for it in findings)
        assert all((it["level"] == "ok") == (not it["remedy"]) for it in findings)
        findings.sort(key=lambda it: ["ok", "warning", "problem"].index(it["level"]))
        return {it["check"]: f"{it['level']}: {it['text']}; {it['remedy']}" for it in findings}

    return doctor


def in_own_mounts(script):
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


@pytest.mark.parametrize("access", ["preload", pytest.param("both", marks=NEEDS_FUSE)])
def test_a_sound_node_passes_and_is_left_as_it_was(doctor, tmp_path, access):
    found = doctor(access=access)
    for check in ["scratch", "shim", "slurm", *(["fuse"] if access == "both" else [])]:
        assert found[check].startswith("ok")
    assert list((tmp_path / "scratch").iterdir()) == []


def test_every_mistake_in_the_options_is_found_at_once(doctor, tmp_path):
    found = doctor("--mount", tmp_path / "slurm.conf", "--dataset", "imags", "data", scratch="nvme")
    assert found["scratch"].startswith(f"problem: {tmp_path}/nvme does not exist")
    assert found["mount"].startswith("problem")
    assert "imags" in found["staging"]
    assert not (tmp_path / "nvme").exists()
    assert "lower --capacity" in doctor("--capacity", "900P")["scratch"]


@pytest.mark.needs_root
@pytest.mark.parametrize(
    ("mount", "finding"),
    [
        ("mount -t tmpfs -o size=64m none scratch", "is small: it has only 64.0 MiB free"),
        ("mount -t tmpfs -o size=2g,noexec none scratch", "noexec"),
        ("mount -t tmpfs -o ro none scratch", "that you can write to"),
    ],
)
def test_a_poor_scratch_is_named(doctor, mount, finding):
    assert finding in doctor(before=in_own_mounts(mount))["scratch"]


@pytest.mark.parametrize("access", [pytest.param("fuse", marks=NEEDS_FUSE)])
def test_scratch_that_is_not_local_is_a_problem(doctor, up, access):
    assert "network or FUSE file system" in doctor(scratch=up(access=access).mount)["scratch"]


@pytest.mark.needs_root
def test_missing_fuse_is_a_problem_only_where_it_is_needed(doctor):
    without = in_own_mounts("mount --bind /dev/null /dev/fuse")
    assert doctor(access="auto", before=without)["fuse"].startswith("warning")
    assert doctor(access="fuse", before=without)["fuse"].startswith("problem")


def test_a_low_limit_is_named(doctor):
    assert "ulimit -Hn" in doctor(before=["prlimit", "--nofile=256:256"])["limits"]


@pytest.mark.needs_root
def test_the_hooks_settings_and_key_are_checked(doctor, mayfly, tmp_path):
    site = tmp_path / "site"
    run(mayfly, "slurm", "init", site, "--scratch", tmp_path / "scratch")
    conf = tmp_path / "slurm.conf"
    conf.write_text(f"\ufeffProlog={site}/prolog\r\nPrologFlags=Alloc,DeferBatch\r\n")
    assert all(doctor()[check].startswith("ok") for check in ["slurm", "site", "key"])

    conf.write_text(f"Prolog={site}/prolog\n")
    (site / "site.key").chmod(0o644)
    (site / "epilog").write_bytes((site / "epilog").read_bytes().replace(b"\n", b"\r\n"))
    found = doctor()
    assert found["slurm"].startswith("problem: PrologFlags")
    assert "has mode 644, not 600" in found["key"]
    assert "Windows" in found["hooks"]


def test_a_program_is_judged_without_being_run(mayfly, tmp_path):
    source = '#include <stdio.h>\nint main(void) { return !fopen("ran", "w"); }'
    compile_c(source, tmp_path / "dynamic")
    compile_c(source, tmp_path / "static", "-static")
    shutil.copy(tmp_path / "dynamic", tmp_path / "setuid")
    (tmp_path / "setuid").chmod(0o4755)
    note = r".section .note.go.buildid,\"a\",@note; .long 4,4,4; .ascii \"Go\\0\\0abcd\"; .text"
    compile_c(f'__asm__("{note}");\n{source}', tmp_path / "go")
    (tmp_path / "script").write_text("#!/usr/bin/env -S A=b ./static -x\n")
    (tmp_path / "windows").write_text("#!/bin/sh\r\n")
    (tmp_path / "text").write_text("hello\n")

    for program, status, said in [
        ("./dynamic", 0, "the shim can serve"),
        ("python", 0, "the shim can serve"),
        ("./static", 1, "statically linked"),
        ("./setuid", 1, "set-user-ID"),
        ("./go", 1, "written in Go"),
        ("./script", 1, "statically linked"),
        ("./windows", 1, "Windows"),
        ("./text", 1, "neither"),
        ("missing", 1, "on PATH"),
    ]:
        ran = run(mayfly, "doctor", program, cwd=tmp_path, status=status)
        assert said in ran.stdout + ran.stderr
    assert not (tmp_path / "ran").exists()
