"""A container's image, made from this machine's own programs."""

import re
import shutil
from pathlib import Path

from harness.commands import run

PROGRAMS = ("sh", "cat", "wc", "mkdir", "env")


def make_image(directory):
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp", "home", "root"):
        (directory / name).mkdir(parents=True)
    for name in ("passwd", "group", "hosts", "resolv.conf"):
        (directory / "etc" / name).touch()
    for name in PROGRAMS:
        program = shutil.copy(f"/usr/bin/{name}", directory / "bin")
        for library in map(Path, re.findall(r"(/\S+) \(", run("ldd", program).stdout)):
            place = directory / library.parent.relative_to("/")
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, place)
    return directory
