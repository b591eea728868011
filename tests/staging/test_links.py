"""Symbolic links lead to the same bytes after a copy."""

import os
import random
import shutil
import stat

import pytest

from harness import ORDINARY_UID
from harness.files import CHUNK, noise, read, write

WAYS_IN = ["--stage-in", "--dataset"]


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def reached(top, paths):
    """What each path leads to: a file's bytes, a directory's names, or nothing."""

    def content(path):
        if os.path.isdir(path):
            return sorted(os.listdir(path))
        return read(path) if os.path.exists(path) else None

    return {path: content(os.path.join(top, path)) for path in paths}


@pytest.mark.parametrize("access", ["preload", pytest.param("fuse", marks=pytest.mark.needs_root)])
@pytest.mark.parametrize("way", WAYS_IN)
def test_a_snapshot_brings_its_blobs(up, tmp_path, way, access):
    blobs = {"config": b"{}", "empty": b"", "sub/weights": noise(3 * CHUNK + 1)}
    (tmp_path / "blobs").mkdir()
    for number, (name, data) in enumerate(blobs.items()):
        write(tmp_path / f"blobs/{number}", data)
        link(tmp_path / "snapshots/abc" / name, "../" * (2 + name.count("/")) + f"blobs/{number}")
    instance = up(way, tmp_path / "snapshots/abc", "model", access=access)
    assert instance.agent(0)(reached, "model", list(blobs)) == blobs
    shutil.rmtree(tmp_path / "blobs")
    node = instance.agent(1)
    assert node(reached, "model", list(blobs)) == blobs
    assert node(lambda: [it.name for it in os.scandir("model") if it.is_symlink()]) == []


def make_tangle(top, seed):
    """Random links in, out of and back into `top/tree`. Returns their paths from there."""
    chance = random.Random(seed)
    directories = ["tree", "tree/a", "tree/a/b", "beside", "beside/c"]
    places = [*directories, "missing"]
    for directory in directories:
        os.makedirs(f"{top}/{directory}", exist_ok=True)
        write(f"{top}/{directory}/file", directory.encode())
        places += [f"{directory}/file"] * 2
    links = []
    for number in range(80):
        directory, place = chance.choice(directories), chance.choice(places)
        if chance.random() < 0.2:
            target = f"{top}/{place}"
        else:
            detour = chance.choice([it for it in places if os.path.isdir(f"{top}/{it}")])
            detour = chance.choice([directory, detour])
            rest = os.path.relpath(f"{top}/{place}", os.path.realpath(f"{top}/{detour}"))
            target = os.path.relpath(f"{top}/{detour}", f"{top}/{directory}") + "/" + rest
        os.symlink(target.removeprefix("./"), f"{top}/{directory}/{number}")
        places.append(f"{directory}/{number}")
        if directory.startswith("tree"):
            links.append(f"{directory}/{number}".removeprefix("tree/"))
    return links


@pytest.mark.parametrize("way", WAYS_IN)
def test_any_link_of_a_source_leads_where_it_did(up, tmp_path, way):
    tangles = {seed: make_tangle(tmp_path / str(seed), seed) for seed in range(4)}
    options = [word for seed in tangles for word in (way, tmp_path / f"{seed}/tree", f"in{seed}")]
    node = up(*options).agent(1)
    for seed, links in tangles.items():
        assert node(reached, f"in{seed}", links) == reached(tmp_path / f"{seed}/tree", links), seed


@pytest.mark.parametrize("way", ["--stage-out", "--drain"])
def test_any_link_of_the_job_leads_where_it_did(up, tmp_path, way):
    instance = up(way, "tree", tmp_path / "one", way, "beside", tmp_path / "deep/other")
    node = instance.agent(1)
    links = node(make_tangle, str(instance.mount), 0)
    expected = node(reached, "tree", links)
    instance.down()
    assert reached(tmp_path / "one", links) == expected


@pytest.mark.parametrize("way", ["--stage-out", "--drain"])
def test_links_out_of_a_staged_tree(up, tmp_path, way):
    write(tmp_path / "sample", b"sample")
    instance = up("--dataset", tmp_path / "sample", "data", way, "out", tmp_path / "saved")
    (tmp_path / "alias").symlink_to(instance.mount)
    instance.shell(f"""
        mkdir -p out/sub blobs; echo 7 >out/7; echo blob >blobs/1
        ln -s "$PWD/out/7" out/sub/latest; ln -s {tmp_path}/alias/out/7 out/aliased
        ln -s ../blobs/1 out/model; ln -s ../data out/input; ln -s /etc/passwd out/outside
        ln -s "$PWD/out/loop" out/loop; ln -s "$PWD/out" newest""")
    instance.mayfly("stage-out", "newest", tmp_path / "by-link")
    instance.down()
    for saved in (tmp_path / "saved", tmp_path / "by-link"):
        targets = {it.name: os.readlink(it) for it in saved.rglob("*") if it.is_symlink()}
        assert targets == {
            "latest": "../7",
            "aliased": "7",
            "input": str(tmp_path / "sample"),
            "outside": "/etc/passwd",
            "loop": "loop",
        }
        assert read(saved / "model") == b"blob\n"


@pytest.mark.needs_root
@pytest.mark.parametrize("way", WAYS_IN)
def test_a_third_users_link_brings_no_file_in(up, tmp_path, way):
    write(tmp_path / "private", b"private")
    link(tmp_path / "source/planted", "../private")
    os.lchown(tmp_path / "source/planted", ORDINARY_UID, -1)
    node = up(way, tmp_path / "source", "in").agent()
    assert stat.S_ISLNK(node(os.lstat, "in/planted").st_mode)
    assert node(os.readlink, "in/planted") == str(tmp_path / "private")


def test_a_snapshot_that_cannot_fit_is_refused_with_its_size(up, tmp_path):
    write(tmp_path / "blob", noise(20 * CHUNK))
    link(tmp_path / "snapshot/model", "../blob")
    instance = up("--capacity", "8M")
    assert "20.0 MiB" in instance.mayfly("stage-in", tmp_path / "snapshot", "in", status=1).stderr


def test_a_drained_link_keeps_up_with_the_job(up, tmp_path):
    out = tmp_path / "out"
    instance = up("--drain", "out", out)
    instance.shell("""
        mkdir -p out/new blobs; echo 1 >blobs/model; echo base >out/base
        ln -s ../blobs/model out/model; ln -s ../blobs/later out/early
        ln -s "$PWD/out/base" out/new/base; ln -s "$PWD/out/base" out/moved""")
    instance.mayfly("drain", "--wait")
    assert reached(out, ["model", "new/base"]) == {"model": b"1\n", "new/base": b"base\n"}
    instance.shell("""
        echo 22 >blobs/model; echo 3 >blobs/later
        mkdir out/steps; mv out/new out/steps/1; mv out/moved out/steps/moved""")
    instance.mayfly("drain", "--wait")
    moved = {"steps/1/base": b"base\n", "steps/moved": b"base\n"}
    assert reached(out, moved) == moved
    instance.down()
    assert reached(out, ["model", "early"]) == {"model": b"22\n", "early": b"3\n"}
