"""What the end-to-end tests share. The fixtures that hand these out are in conftest.py."""

from harness.agent import Agent
from harness.commands import (
    BINARY,
    ORDINARY_UID,
    REPOSITORY,
    as_ordinary_user,
    clean_environment,
    compile_c,
    is_running,
    mounts_under,
    run,
    undocumented,
    wait_until,
)
from harness.instance import Instance

__all__ = [
    "BINARY",
    "ORDINARY_UID",
    "REPOSITORY",
    "Agent",
    "Instance",
    "as_ordinary_user",
    "clean_environment",
    "compile_c",
    "is_running",
    "mounts_under",
    "run",
    "undocumented",
    "wait_until",
]
