"""A busy daemon moves its code to huge pages, while it serves."""

import mmap
import time
from pathlib import Path

from harness import wait_until
from harness.commands import with_huge_pages
from harness.faults import check, daemon_pid, memory_bytes
from harness.files import noise, read, write

HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25
PULSE_S = 2.5


def kernel_gives_huge_pages():
    with mmap.mmap(-1, 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE) as memory:
        memory.write(bytes(len(memory)))
        try:
            memory.madvise(MADV_COLLAPSE)
        except OSError:
            return False
    return True


def huge_bytes(pid):
    return memory_bytes(pid, "AnonHugePages")


def seconds_worked(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def write_and_read():
    data = noise(5000)
    for number in range(50):
        write(str(number), data[number:])
        assert read(str(number)) == data[number:]


def work(instance, seconds):
    pid, program = daemon_pid(instance, 0), instance.agent()
    wait_until(lambda: program(write_and_read) or seconds_worked(pid) > seconds, "work", 60)


def test_only_a_busy_daemons_code_is_in_huge_pages(up):
    instance = up(nodes=1)
    pid, program = daemon_pid(instance, 0), instance.agent()
    time.sleep(PULSE_S + 0.5)
    assert huge_bytes(pid) == (0, 0)

    if kernel_gives_huge_pages():
        wait_until(lambda: program(write_and_read) or huge_bytes(pid)[0], "huge pages", 60)
    work(instance, seconds_worked(pid) + 0.5)
    assert daemon_pid(instance, 0) == pid and huge_bytes(pid)[1] == 0
    check(instance)


def test_a_launcher_that_has_huge_pages_off_keeps_the_code_in_its_file(up, mayfly):
    instance = up(nodes=1, mayfly=[*with_huge_pages(False), mayfly])
    work(instance, 1)
    time.sleep(PULSE_S + 0.5)
    assert memory_bytes(daemon_pid(instance, 0), "Anonymous")[0] < HUGE_PAGE
