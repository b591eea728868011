"""Paths around the mount's edge: the shim must answer as Linux does over a real mount."""

import itertools
import os
import shutil

import pytest

from harness import Instance
from harness.files import error_of, read, write
from harness.fronts import NEEDS_FUSE

pytestmark = NEEDS_FUSE

# From a directory `side`, whose links `to-…` lead to the other side of the edge.
WAYS = ["file", "file/", "folder", "folder/", "folder/.", "folder/..", "new", "new/"]
WAYS += ["missing/new", "file/new", "to-folder", "to-folder/", "to-folder/new", "to-file"]
WAYS += ["to-file/", "to-new", "to-new/", "to-new/new", "to-top", "to-top/", "to-top/new"]
WAYS += ["to-top/side", "to-top/side/file", "to-top/side/new"]
PAIR_CALLS = {
    "rename": os.rename,
    "link": lambda old, new: os.link(old, new, follow_symlinks=False),
    # Python uses `linkat`, which can follow, only if it is given a directory.
    "link, following": lambda old, new: os.link(old, new, src_dir_fd=-100, follow_symlinks=True),
}
LONE_CALLS = {
    "stat": os.stat,
    "lstat": os.lstat,
    "readlink": os.readlink,
    "list": os.listdir,
    "read": read,
    "write": write,
    "create": lambda path: os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY)),
    "truncate": lambda path: os.truncate(path, 0),
    "utime": os.utime,
    "mkdir": os.mkdir,
    "mkfifo": os.mkfifo,
    "symlink": lambda path: os.symlink("anywhere", path),
    "unlink": os.unlink,
    "rmdir": os.rmdir,
}
# Where two errors apply, POSIX allows either: the call, its last path, Linux's and the shim's.
EITHER_ERROR = [
    ("rename", "out/to-top/side", "ENOTEMPTY", "EISDIR"),
    ("rename", "out/to-top/side", "ENOTEMPTY", "ENOTDIR"),
    ("create", "mount/", "EISDIR", "EEXIST"),
]


def names_of_mount_point(mount):
    return {"mount": f"{mount}", "mount/": f"{mount}/", "around": f"{mount}/../{mount.name}"}


def lay_out(mount, outside):
    for top in (mount, outside):
        for entry in list(os.scandir(top)):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry)
    for side, other in itertools.permutations([f"{mount}/side", f"{outside}/side"]):
        os.makedirs(f"{side}/folder")
        write(f"{side}/file")
        for name in ("file", "folder", "new"):
            os.symlink(f"{other}/{name}", f"{side}/to-{name}")
        os.symlink(os.path.dirname(other), f"{side}/to-top")


def tree(top):
    return {
        entry.name: tree(entry) if entry.is_dir(follow_symlinks=False) else entry.is_symlink()
        for entry in os.scandir(top)
    }


def outcomes(call, mount, outside):
    """For each choice of paths, the error of `call` or else the names that it leaves."""
    tops = {"in": mount, "out": outside}
    paths = {f"{side}/{way}": f"{top}/side/{way}" for side, top in tops.items() for way in WAYS}
    paths |= {f"mount{way}": f"{mount}{way}" for way in ("/.", "/..", "/side/..")}
    if call != "rename":
        paths |= names_of_mount_point(mount)
    function = (PAIR_CALLS | LONE_CALLS)[call]
    seen = {}
    lay_out(mount, outside)
    for choice in itertools.product(paths, repeat=2 if call in PAIR_CALLS else 1):
        seen[choice] = error_of(function, *map(paths.get, choice))
        if seen[choice] is None:
            seen[choice] = tree(mount), tree(outside)
            lay_out(mount, outside)
    return seen


@pytest.fixture(scope="module")
def kernel(mayfly):
    with Instance(access="fuse") as instance:
        yield instance


@pytest.mark.parametrize("call", PAIR_CALLS | LONE_CALLS)
def test_each_path_does_as_over_a_real_mount(kernel, either, outsider, tmp_path, call):
    expected = outcomes(call, kernel.mount, tmp_path)
    assert {type(outcome) for outcome in expected.values()} == {str, tuple}
    seen = outsider(outcomes, call, either.mount, tmp_path)
    for choice in expected:
        if (call, choice[-1], expected[choice], seen[choice]) in EITHER_ERROR:
            seen[choice] = expected[choice]
    assert seen == expected


def test_the_mount_point_is_neither_moved_nor_replaced(either, outsider, tmp_path):
    outsider(lay_out, either.mount, tmp_path)
    before = outsider(tree, either.mount), tree(tmp_path)
    for name in names_of_mount_point(either.mount).values():
        assert outsider(error_of, os.rename, name, tmp_path / "new") == "EBUSY"
        assert outsider(error_of, os.rename, tmp_path / "side/folder", name) == "EBUSY"
    assert (outsider(tree, either.mount), tree(tmp_path)) == before


def test_a_directory_entered_by_a_link_is_on_the_mounts_side(either, outsider, tmp_path):
    outsider(lay_out, either.mount, tmp_path)
    outsider(os.chdir, tmp_path / "side/to-top/side")
    outsider(write, "draft", b"bytes")
    outsider(os.replace, "draft", either.mount / "final")
    outsider(os.link, either.mount / "final", "again")
    assert outsider(read, either.mount / "side/again") == b"bytes"
    assert outsider(error_of, os.rename, "again", tmp_path / "new") == "EXDEV"


def test_a_refused_link_to_the_top_leaves_it_whole(either, outsider):
    outsider(write, either.mount / "kept", b"bytes")
    assert outsider(error_of, os.link, either.mount, either.mount / "second") == "EPERM"
    assert outsider(os.stat, either.mount).st_nlink > 0
    assert outsider(read, either.mount / "kept") == b"bytes"
