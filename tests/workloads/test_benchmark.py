"""The benchmark runs, at a tiny size, and its results are sound. Nothing here is about speed."""

import json
import math
import xml.etree.ElementTree as ElementTree

import pytest

from harness import run
from harness.commands import mounts_under

# The parts whose tools scripts/test installs.
PARTS = ["files", "dataset", "checkpoint", "overhead", "trees", "daemons", "growth", "fio", "dd"]


@pytest.mark.needs_root
@pytest.mark.timeout(1200)
def test_each_part_reports_and_cleans_up(speed, mayfly, tmp_path):
    scratch, disk, other, out = (tmp_path / name for name in ("scratch", "disk", "other", "out"))
    for folder in (scratch, disk, other):
        folder.mkdir()
    places = ["--mayfly", mayfly, "--scratch", scratch, "--disk", disk, "--out", out]
    baseline = ["--baseline", f"R&D={other}", "--prefix", "R&D=env NODE={node}"]
    table = run(speed, *PARTS, "--quick=1000", "--rounds=1", *places, *baseline, timeout=600).stdout

    report = json.loads((out / "speed.json").read_text())
    assert (report["version"], report["work_divided_by"], report["notes"]) == (1, 1000, [])
    rows = {(row["work"], row["file_system"]): row for row in report["results"]}
    assert len(rows) == len(report["results"])
    assert rows.keys() >= {
        ("create", "R&D"),
        ("dataset: warm epoch", "bindfs"),
        ("dataset: warm epoch", "mayfly, FUSE"),
        ("checkpoint: read", "mayfly, 2 copies"),
        ("import torch", "mayfly"),
        ("outside the mount: rename", "mayfly, with FUSE"),
        ("outside the mount: copytree", "mayfly"),
        ("2 daemons: time until ready", "mayfly"),
        ("one directory: first entry of a listing", "mayfly, 1000 files"),
        ("fio: 4 KiB random reads, cold", "mayfly"),
        ("dd: read", "R&D"),
    }
    chart = {text.text for text in ElementTree.parse(out / "speed.svg").iter()}
    for (work, _), row in rows.items():
        assert row["rounds"] == [row["median"]] and math.isfinite(row["median"]), row
        assert row["median"] > 0 or row["unit"] == "percent", row
        assert (row["latency_median_us"] or 0) <= (row["latency_p99_us"] or 0), row
        assert work in table and work in chart
    share = rows["create", "mayfly"]["median"] / rows["create", "tmpfs"]["median"]
    assert rows["create", "mayfly"]["share_of_tmpfs"] == pytest.approx(share)
    assert [path for folder in (scratch, disk, other) for path in folder.iterdir()] == []
    assert mounts_under(tmp_path) == []
