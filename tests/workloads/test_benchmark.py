"""The benchmark runs, at a tiny size, and its results are sound. Nothing here is about speed."""

import json
import math
import re
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from harness import REPOSITORY, mounts_under, run

# The parts whose tools scripts/test installs, but for `import`, which loads gigabytes at any size.
PARTS = ["files", "checkpoint", "dataset", "staging", "training", "drain", "overhead", "trees"]
PARTS += ["daemons", "growth", "model/25", "disks/40", "loss/25", "fio", "dd"]
SHIM, FUSE = "mayfly", "mayfly, FUSE"


@pytest.mark.needs_root
@pytest.mark.timeout(1200)
def test_each_part_reports_and_cleans_up(speed, mayfly, tmp_path):
    scratch, disk, other, out = (tmp_path / name for name in ("scratch", "disk", "other", "out"))
    for directory in (scratch, disk, other):
        directory.mkdir()
    for node in (0, 1):
        (tmp_path / f"other{node}").symlink_to(other)
    options = ["--mayfly", mayfly, "--scratch", scratch, "--disk", disk, "--out", out]
    options += ["--baseline", f"R&D={other}{{node}}", "--prefix", "R&D=env NODE={node}"]
    options += ["--quick=1000", "--rounds=1"]
    cgroups = set(Path("/sys/fs/cgroup").glob("**/mayfly-bench-*"))
    table = run(speed, *PARTS, *options, cwd=REPOSITORY, timeout=900).stdout

    report = json.loads((out / "speed.json").read_text())
    assert (report["version"], report["notes"]) == (2, [])
    assert report["parts"] == [part if "/" in part else f"{part}/1000" for part in PARTS]
    rows = {(row["work"], row["file_system"]): row for row in report["results"]}
    assert len(rows) == len(report["results"])
    assert rows.keys() >= {
        ("create", "R&D"),
        ("create", FUSE),
        ("dataset: warm epoch", "bindfs"),
        ("dataset: warm epoch", FUSE),
        ("checkpoint, 2 copies: read", SHIM),
        ("stage in 100 files of 4 KiB, slow source", "cp -a"),
        ("train 3 epochs on 60 images, slow source", "direct"),
        ("drain beside 1,000 old files: a later file arrives", SHIM),
        ("buffer beside 1,000 old files: the start", SHIM),
        ("outside the mount: import torch", SHIM),
        ("outside the mount: tar x", "no shim"),
        ("outside the mount: cp -a", FUSE),
        ("2 daemons: time until ready", SHIM),
        ("1,000 files in one directory: first entry of a listing", SHIM),
        ("model: cold reads", SHIM),
        ("model: cold reads by 8 programs from 4 disks", "one disk"),
        ("loss: loading the checkpoint", "disk"),
        ("loss: until all has two copies", SHIM),
        ("fio: 4 KiB random reads, cold", SHIM),
        ("dd: read", "R&D"),
    }
    chart = {text.text for text in ElementTree.parse(out / "speed.svg").iter()}
    for (work, _), row in rows.items():
        assert len(row["rounds"]) == (3 if work.startswith("outside") else 1), row
        assert row["median"] == sorted(row["rounds"])[len(row["rounds"]) // 2], row
        assert math.isfinite(row["median"]) and (row["median"] > 0 or row["unit"] == "percent"), row
        assert (row["latency_median_us"] or 0) <= (row["latency_p99_us"] or 0), row
        assert work in table and work in chart
    share = rows["create", SHIM]["median"] / rows["create", "tmpfs"]["median"]
    assert rows["create", SHIM]["share_of_reference"] == pytest.approx(share)
    # Four links of 50 MB/s, and four disks of 40 MB/s, each with its allowance for bursts.
    assert rows["model: shards below a drain, 2 copies", "plain TCP"]["median"] < 200
    assert rows["model: cold reads", "disk"]["median"] < 400
    assert [path for directory in (scratch, disk, other) for path in directory.iterdir()] == []
    assert mounts_under(tmp_path) == []
    assert set(Path("/sys/fs/cgroup").glob("**/mayfly-bench-*")) <= cgroups


def row(work, file_system, unit, rounds, share=None, goal=None):
    median = sorted(rounds)[len(rounds) // 2]
    names = {"work": work, "file_system": file_system, "unit": unit}
    return names | {"median": median, "rounds": rounds, "share_of_reference": share, "goal": goal}


def test_publishing_rewrites_the_figures_and_nothing_else(speed, tmp_path):
    (tmp_path / "docs").mkdir()
    pages = ["README.md", "docs/performance.md"]
    for page in pages:
        shutil.copy(REPOSITORY / page, tmp_path / page)
    cost = {"times_reference": 1.1}
    rows = [
        row("create", "tmpfs", "per_second", [200_000, 100_000, 400_000]),
        row("create", SHIM, "per_second", [31_249, 20_000, 40_000]),
        row("create", FUSE, "per_second", [4000, 4000, 4000]),
        row("create", "Other", "per_second", [5000, 2000, 8000]),
        row("tar", "no shim", "milliseconds", [100]),
        row("tar", SHIM, "milliseconds", [125], 0.8, cost),
        row("tar", FUSE, "milliseconds", [104], 0.96, cost),
        row("arrival", SHIM, "seconds", [0.25], goal={"at_most": 2}),
    ]
    machine = {"name": "a laptop", "cores": 8, "memory_bytes": 16 << 30, "linux": "6.1"}
    results = {"version": 2, "machine": machine, "nodes": 2, "rounds": 3, "parts": ["files/4"]}
    (tmp_path / "run.json").write_text(json.dumps(results | {"results": rows, "notes": []}))
    run(speed, "--publish", "run.json", cwd=tmp_path)

    readme, page = ((tmp_path / page).read_text() for page in pages)
    assert "- create: 31,200/s, 0.16x tmpfs, 6.2x Other\n" in readme
    assert "a laptop, with 8 cores, 16 GiB and Linux 6.1" in page
    assert [line for line in page.splitlines() if re.match(r"\| (create|tar|arrival)", line)] == [
        "| create | 31,200/s | 4,000/s | tmpfs 200,000/s | 0.16x; 0.020x |  "
        "| Other 5,000/s | 6.2x; 0.80x |",
        "| tar | 125 ms | 104 ms | no shim 100 ms | 0.80x; 0.96x "
        "| ≥ 0.91x, missed without FUSE |  |  |",
        "| arrival | 0.250 s |  |  |  | ≤ 2 s |  |  |",
    ]
    for name in pages:
        texts = [(top / name).read_text() for top in (REPOSITORY, tmp_path)]
        before, after = (re.sub("(?s)<!-- Begin.*<!-- End", "", text) for text in texts)
        assert before == after
    chart = {text.text for text in ElementTree.parse(tmp_path / "docs/performance.svg").iter()}
    assert "Other 5,000/s" in chart

    (tmp_path / "run.json").write_text('{"version": 1}')
    refusal = run(speed, "--publish", "run.json", cwd=tmp_path, status=1).stderr
    assert "run.json" in refusal and "version is not 2" in refusal
