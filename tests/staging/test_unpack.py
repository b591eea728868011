"""`--unpack`: archives as the usual tools make them, and those that must be refused."""

import io
import os
import tarfile
import zipfile

import pytest

from harness import run
from harness.files import CHUNK, noise, read, write
from harness.sandbox import OWN_FAILURE
from harness.trees import contents, describe, make_awkward_tree, make_files


def in_seconds(found):
    return {path: (mode, ns // 10**9, *rest) for path, (mode, ns, *rest) in found.items()}


@pytest.mark.parametrize("options", [["--sparse"], ["--gzip", "--format=pax"], ["--zstd"]])
def test_a_tar_arrives_whole_and_is_spread_over_the_nodes(up, tmp_path, options):
    make_awkward_tree(tmp_path / "tree")
    if options != ["--sparse"]:
        os.truncate(tmp_path / "tree/sparse", 0)
        os.rename(tmp_path / "tree/new\nline", tmp_path / "tree/one line")
    run("tar", "--create", *options, "--file", tmp_path / "archive", "-C", tmp_path / "tree", ".")
    instance = up("--unpack", tmp_path / "archive", "in/data", nodes=3)
    found = instance.agent(2)(describe, "in/data")
    assert in_seconds(found) == in_seconds(describe(tmp_path / "tree"))
    assert all(node["stored_bytes"] >= CHUNK for node in instance.status()["nodes"])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_in_s3(up, bucket, tmp_path, method):
    files = make_files(tmp_path, 300, 900, directories=7) | {"é/large": noise(9 * CHUNK)}
    with zipfile.ZipFile(tmp_path / "data.zip", "w", method, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    bucket.put("data.zip", read(tmp_path / "data.zip"))
    instance = up("--unpack", f"{bucket.url}/data.zip", "data", env=bucket.environment)
    assert instance.agent(1)(contents, "data") == files
    assert "301 files" in instance.started.stderr


def tar_of(*entries, mode="w"):
    """An entry is a name with its bytes, or with a kind of link and its target."""
    with tarfile.open(fileobj=(result := io.BytesIO()), mode=mode) as archive:
        for name, *what in entries:
            entry = tarfile.TarInfo(name)
            if len(what) == 2:
                entry.type, entry.linkname = what
            else:
                entry.size = len(what[0])
            archive.addfile(entry, io.BytesIO(what[0]))
    return result.getvalue()


def zip_of(name, data):
    with zipfile.ZipFile(result := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return result.getvalue()


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def test_a_later_entry_replaces_an_earlier_one(up, tmp_path):
    entries = [("a", noise(2 * CHUNK)), ("b", tarfile.SYMTYPE, "a"), ("a", b"1"), ("b", b"2")]
    write(tmp_path / "archive", tar_of(*entries))
    instance = up("--unpack", tmp_path / "archive", ".")
    assert instance.agent(1)(contents, ".") == {"a": b"1", "b": b"2"}


FILE = ("file", noise(100_000))
REFUSED = {
    "dots": (lambda: tar_of(("a/../../out", b"")), "would leave"),
    "absolute": (lambda: tar_of(("/out", b"")), "would leave"),
    "dots in a zip": (lambda: zip_of("../out", b""), "would leave"),
    "hard link": (lambda: tar_of(("a", tarfile.LNKTYPE, "../out")), "would leave"),
    "through a link": (lambda: tar_of(("a", tarfile.SYMTYPE, ".."), ("a/out", b"")), "link"),
    "empty": (lambda: b"", "it is empty"),
    "text": (lambda: b"<html>Not found</html>" * 50, "no tar or zip"),
    "line break": (lambda: tar_of(("long\n" * 30, b"")), "--format=gnu"),
    "xz": (lambda: tar_of(FILE, mode="w:xz"), "only gzip and zstd"),
    "cut in a file": (lambda: tar_of(FILE)[:50_000], "damaged"),
    "cut between files": (lambda: tar_of(("a", b""), ("b", b""))[:512], "damaged"),
    "flipped in gzip": (lambda: flipped(tar_of(FILE, mode="w:gz"), 50_000), "damaged"),
    "flipped in a zip": (lambda: flipped(zip_of(*FILE), 50_000), "damaged"),
    "cut zip": (lambda: zip_of(*FILE)[:50_000], "damaged"),
    "large tar": (lambda: tar_of(("a", bytes(40 * CHUNK)), mode="w:gz"), "--capacity"),
    "large zip": (lambda: zip_of("a", bytes(40 * CHUNK)), "--capacity"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_archive_is_refused_with_the_cause(box, name):
    make, cause = REFUSED[name]
    write(box.work / "archive", make())
    start = ["--access", "preload", "--capacity", "8M", "--unpack", "archive", "data"]
    refused = box("run", *start, "--", "echo", "ran", status=OWN_FAILURE)
    assert cause in refused.stderr and "archive" in refused.stderr and refused.stdout == ""
    assert os.listdir(box.work) == ["archive"]
