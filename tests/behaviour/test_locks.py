"""`flock`, `fcntl` and OFD locks hold across nodes."""

import fcntl
import os
import signal
from fcntl import F_RDLCK, F_UNLCK, F_WRLCK

import pytest

from harness import wait_until
from harness.files import error_of, range_lock, read, write


def flock(descriptor, kind, wait=False):
    operation = {F_RDLCK: fcntl.LOCK_SH, F_WRLCK: fcntl.LOCK_EX, F_UNLCK: fcntl.LOCK_UN}[kind]
    fcntl.flock(descriptor, operation | (0 if wait else fcntl.LOCK_NB))


def process_lock(descriptor, kind, wait=False):
    range_lock(descriptor, fcntl.F_SETLKW if wait else fcntl.F_SETLK, kind)


def ofd_lock(descriptor, kind, wait=False):
    range_lock(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, kind)


every_lock = pytest.mark.parametrize("lock", [flock, process_lock, ofd_lock])


def open_lock():
    return os.open("lock", os.O_CREAT | os.O_RDWR)


@every_lock
def test_readers_share_and_a_writer_excludes(a, b, lock):
    first, second = a(open_lock), b(open_lock)
    a(lock, first, F_RDLCK)
    b(lock, second, F_RDLCK)
    assert b(error_of, lock, second, F_WRLCK) == "EAGAIN"
    a(lock, first, F_UNLCK)
    b(lock, second, F_WRLCK)
    assert a(error_of, lock, first, F_RDLCK) == "EAGAIN"


@every_lock
def test_a_counter_under_a_lock(a, b, lock):
    def count_up():
        descriptor = open_lock()
        for _ in range(50):
            lock(descriptor, F_WRLCK, wait=True)
            os.pwrite(descriptor, b"%d" % (int(os.pread(descriptor, 10, 0)) + 1), 0)
            lock(descriptor, F_UNLCK)

    a(write, "lock", b"0")
    for call in [a.start(count_up), b.start(count_up)]:
        call.result()
    assert a(read, "lock") == b"100"


@every_lock
@pytest.mark.parametrize("ending", ["unlock", "close", "kill"])
def test_a_waiter_gets_the_lock_when_its_holder_lets_go(beside_a, b, lock, ending):
    held, wanted = beside_a(open_lock), b(open_lock)
    beside_a(lock, held, F_WRLCK)
    waiter = b.start(lock, wanted, F_WRLCK, wait=True)
    assert not waiter.is_done(within=0.1)
    if ending == "unlock":
        beside_a(lock, held, F_UNLCK)
    elif ending == "close":
        beside_a(os.close, held)
    else:
        beside_a.kill()
    waiter.result(timeout=20)


@every_lock
def test_a_wait_is_interrupted_by_a_signal_and_takes_nothing(a, b, lock):
    def wait_until_the_alarm(descriptor):
        def ring(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        lock(descriptor, F_WRLCK, wait=True)

    held, wanted = a(open_lock), b(open_lock)
    a(lock, held, F_WRLCK)
    with pytest.raises(TimeoutError):
        b(wait_until_the_alarm, wanted)
    a(lock, held, F_UNLCK)
    a(lock, held, F_WRLCK)


@every_lock
def test_a_waiter_can_be_killed(beside_a, b, lock):
    held = b(open_lock)
    b(lock, held, F_WRLCK)
    waiter = beside_a.start(lambda: lock(open_lock(), F_WRLCK, wait=True))
    assert not waiter.is_done(within=0.2)
    beside_a.kill()
    b(lock, held, F_UNLCK)
    b(lock, held, F_WRLCK, wait=True)


@every_lock
def test_a_closed_lock_is_free_at_once_on_its_own_node(a, lock):
    """HDF5 opens, locks without waiting, and closes, many times in a row."""

    def lock_and_close():
        for _ in range(50):
            descriptor = open_lock()
            lock(descriptor, F_WRLCK)
            os.close(descriptor)

    a(lock_and_close)


def test_ranges_split_and_conflicts_are_described(a, b):
    first, second = a(open_lock), b(open_lock)
    a(range_lock, first, fcntl.F_SETLK, F_WRLCK, 100, 300)
    a(range_lock, first, fcntl.F_SETLK, F_UNLCK, 200, 100)
    b(range_lock, second, fcntl.F_SETLK, F_WRLCK, 200, 100)
    assert b(error_of, range_lock, second, fcntl.F_SETLK, F_RDLCK, 199, 1) == "EAGAIN"
    assert b(range_lock, second, fcntl.F_GETLK, F_RDLCK, 250, 0) == (F_WRLCK, 300, 100)
    assert b(range_lock, second, fcntl.F_GETLK, F_WRLCK, 400, 0)[0] == F_UNLCK
    a(range_lock, first, fcntl.F_SETLK, F_RDLCK, 1000, 0)
    assert b(range_lock, second, fcntl.F_OFD_GETLK, F_WRLCK, 5000, 1) == (F_RDLCK, 1000, 0)


def test_a_process_lock_ends_with_any_close_of_the_file(a, b):
    held, wanted = a(open_lock), b(open_lock)
    a(process_lock, held, F_WRLCK)
    another = a(open_lock)
    a(process_lock, another, F_WRLCK)
    a(lambda: os.close(os.open("lock", os.O_RDONLY)))
    b(process_lock, wanted, F_WRLCK)


@pytest.mark.parametrize("lock", [flock, ofd_lock])
def test_a_descriptions_lock_lasts_until_its_last_descriptor_closes(a, b, lock):
    held, wanted = a(open_lock), b(open_lock)
    a(lock, held, F_WRLCK)
    another = a(open_lock)
    assert a(error_of, lock, another, F_WRLCK) == "EAGAIN"
    duplicate = a(os.dup, held)
    a(os.close, another)
    a(os.close, held)
    assert b(error_of, lock, wanted, F_WRLCK) == "EAGAIN"
    a(os.close, duplicate)
    wait_until(lambda: b(error_of, lock, wanted, F_WRLCK) is None, "the lock")


def test_flock_is_apart_from_the_other_two_kinds(a, b):
    first, second = a(open_lock), b(open_lock)
    a(flock, first, F_WRLCK)
    b(process_lock, second, F_WRLCK)
    assert a(error_of, ofd_lock, first, F_WRLCK) == "EAGAIN"


def test_a_directory_can_be_locked_on_its_own_node(a, beside_a):
    a(flock, a(os.open, ".", os.O_RDONLY), F_WRLCK)
    assert beside_a(lambda: error_of(flock, os.open(".", os.O_RDONLY), F_WRLCK)) == "EAGAIN"
