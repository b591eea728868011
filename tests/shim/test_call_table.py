"""The shim's table of system calls, beside those of the newest kernel."""

import ctypes
import errno
import os
import re
import sys
from pathlib import Path

from harness import REPOSITORY

HEADER = Path(sys.prefix) / "debian/sid/usr/lib/linux/uapi/x86/asm/unistd_64.h"
# From here on, all processors have the same numbers. No call is added below.
FIRST_SHARED_NUMBER = 424
WITHOUT_A_PATH = """
    pidfd_send_signal fsopen fsmount pidfd_open pidfd_getfd process_madvise epoll_pwait2 quotactl_fd
    landlock_create_ruleset landlock_add_rule landlock_restrict_self memfd_secret process_mrelease
    futex_waitv set_mempolicy_home_node cachestat map_shadow_stack futex_wake futex_wait
    futex_requeue statmount listmount lsm_get_self_attr lsm_set_self_attr lsm_list_modules mseal
    listns rseq_slice_yield"""
# Their paths name the kernel's mounts.
ABOUT_MOUNTS = "open_tree open_tree_attr move_mount fsconfig fspick mount_setattr"


def test_no_new_call_has_a_path_that_the_shim_does_not_know():
    """If this fails, give the call a row in dispatch.rs, or name it above."""
    calls = re.findall(r"#define __NR_(\w+) (\d+)", HEADER.read_text())
    new = {name for name, number in calls if int(number) >= FIRST_SHARED_NUMBER}
    table = re.findall(r"SYS_(\w+)", (REPOSITORY / "client-preload/src/dispatch.rs").read_text())
    assert "file_getattr" in new
    assert new - {*table, *WITHOUT_A_PATH.split(), *ABOUT_MOUNTS.split()} == set()


def file_attribute_error(number, path):
    libc, attributes = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(24)
    assert libc.syscall(number, -100, os.fsencode(path), attributes, len(attributes), 0) == -1
    return errno.errorcode[ctypes.get_errno()]


def test_a_file_has_no_flags_to_get_or_set(instance):
    instance.shell("touch file")
    for number in (468, 469):
        errors = [instance.agent()(file_attribute_error, number, it) for it in ("file", "missing")]
        assert errors == ["ENOTSUP", "ENOENT"]
