"""Files that several nodes or fronts map at once, SQLite and LMDB among their users."""

import contextlib
import fcntl
import mmap
import os
import random
import sqlite3

import pytest

from harness import wait_until
from harness.faults import check, daemon_pid, private_bytes
from harness.files import CHUNK, PAGE, error_of, map_file, noise, read, store, write
from harness.fronts import NEEDS_FUSE

pytestmark = NEEDS_FUSE
FRONTS = ["shim", "fuse"]


def together(agents, function):
    calls = [agent.start(function, index) for index, agent in enumerate(agents)]
    return [call.result() for call in calls]


@pytest.mark.parametrize("fronts", [["shim"] * 3, ["fuse"] * 3, ["shim", "fuse", "shim"]], ids=str)
def test_nodes_that_map_for_writing_and_only_read_change_nothing(on, fronts):
    """As with `numpy.memmap`, whose default mode is r+."""
    agents, data = [on(front, node) for node, front in enumerate(fronts)], noise(400_000)
    agents[0](write, "array", data)
    views = [agent.keep(map_file, "array") for agent in agents]
    for agent, view in zip(agents, views, strict=True):
        assert agent(bytes, view) == data
        agent(mmap.mmap.flush, view)
        agent(mmap.mmap.close, view)
    assert [agent(read, "array") for agent in agents] == [data] * 3


@pytest.mark.parametrize("fronts", [["shim"] * 3, ["fuse"] * 3, ["shim", "fuse", "shim"]], ids=str)
@pytest.mark.parametrize("cell", [1, 1000, CHUNK + 5])
def test_nodes_fill_their_own_cells_of_a_mapping(on, both, fronts, cell):
    size = max(3 * cell, 30_000)
    agents = [on(front, node) for node, front in enumerate(fronts)]
    agents[0](write, "array", noise(size))
    views = [agent.keep(map_file, "array") for agent in agents]
    for seed in (1, 2, 0):

        def fill(view, index, seed=seed):
            data = noise(size, seed)
            for start in range(index * cell, size, 3 * cell):
                store(view, start, data[start : start + cell])

        for step in (fill, lambda view, _: view.flush()):
            calls = [it.start(step, views[index], index) for index, it in enumerate(agents)]
            for call in calls:
                call.result()
        for agent, view in zip(agents, views, strict=True):
            assert agent(bytes, view) == agent(read, "array") == noise(size, seed)
    assert check(both)["damaged"] == []


@pytest.mark.parametrize("fronts", [["fuse"] * 4, ["shim", "shim", "fuse", "fuse"]], ids=str)
def test_stores_writes_and_commits_in_any_order_keep_each_writers_bytes(on, fronts):
    size = 3 * PAGE

    def churn(index):
        choices, own = random.Random(index), bytearray(size // 4)
        with open("array", "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            for _ in range(150):
                cell = choices.randrange(len(own))
                own[cell] = choices.randrange(3)
                os.pwrite(file.fileno(), own[cell : cell + 1], 4 * cell + index)
                for cell in choices.sample(range(len(own)), 50):
                    own[cell] = view[4 * cell + index] = choices.randrange(3)
                if choices.random() < 0.3:
                    view.flush()
                assert view[index::4] == own
        return own

    agents = [on(front, index % 3) for index, front in enumerate(fronts)]
    agents[0](write, "array", bytes(size))
    columns = together(agents, churn)
    for agent in agents:
        array = agent(read, "array")
        assert [array[index::4] for index in range(4)] == columns


@pytest.mark.parametrize("front", FRONTS)
def test_a_store_reaches_another_nodes_mapping_with_no_call(on, front):
    agents = [on(front, node) for node in range(2)]
    agents[0](write, "flag", bytes(PAGE))
    views = [agent.keep(map_file, "flag") for agent in agents]
    for turn in range(3):
        agents[turn % 2](store, views[turn % 2], 0, b"%d" % turn)
        other, view = agents[1 - turn % 2], views[1 - turn % 2]
        wait_until(lambda: other(bytes, view)[:1] == b"%d" % turn, "the store")  # noqa: B023


@pytest.mark.parametrize("places", [("shim", 0, "shim", 1), ("fuse", 0, "fuse", 1)], ids=str)
def test_unordered_stores_to_one_byte_give_an_errno(on, places):
    agents = [on(*places[:2]), on(*places[2:])]
    agents[0](write, "counter", bytes(PAGE))
    views = [agent.keep(map_file, "counter") for agent in agents]

    def collide():
        values = [agent(bytes, view)[0] for agent, view in zip(agents, views, strict=True)]
        for index, agent in enumerate(agents):
            agent(store, views[index], 0, bytes([(values[index] + 1 + index) % 256]))
        flush = mmap.mmap.flush
        return {agent(error_of, flush, view) for agent, view in zip(agents, views, strict=True)}

    wait_until(lambda: "EBUSY" in collide(), "an error")


PAIRS = [("shim", 0, "fuse", 0), ("fuse", 0, "fuse", 1), ("shim", 0, "shim", 1)]
PAIRS += [("fuse", 0, "shim", 1)]


@pytest.mark.parametrize("places", PAIRS, ids=str)
def test_a_counter_in_a_mapping_counts_under_a_lock_on_another_file(on, places):
    def count(_):
        view = map_file("counter")
        with open("lock", "w") as lock:
            for _ in range(30):
                fcntl.lockf(lock, fcntl.LOCK_EX)
                view[:3] = b"%d" % (int(view[:3]) + 1)
                fcntl.lockf(lock, fcntl.LOCK_UN)
        view.flush()

    agents = [on(*places[:2]), on(*places[2:])]
    agents[0](write, "counter", b"100")
    together(agents, count)
    assert agents[0](read, "counter") == b"160"


def ask(query):
    with contextlib.closing(sqlite3.connect("db", timeout=30, isolation_level=None)) as database:
        return database.execute(query).fetchall()


@pytest.mark.parametrize("places", PAIRS, ids=str)
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_keeps_every_row_that_it_has_taken(on, places, journal):
    def insert(index):
        taken, database = 0, sqlite3.connect("db", timeout=30, isolation_level=None)
        for _ in range(40):
            with contextlib.suppress(sqlite3.OperationalError):
                database.execute("pragma synchronous=off")
                database.execute("insert into t values (?, randomblob(2000))", (index,))
                taken += 1
        database.close()
        return taken

    agents = [on(*places[:2]), on(*places[2:])]
    agents[0](ask, f"pragma journal_mode={journal}")
    agents[0](ask, "create table t(who, padding)")
    taken = together(agents, insert)
    assert min(taken) == 40 if journal == "delete" else max(taken) > 0
    for index, agent in enumerate(agents):
        assert agent(ask, f"select count(*) from t where who = {index}") == [(taken[index],)]
        assert agent(ask, "pragma integrity_check") == [("ok",)]


@pytest.mark.parametrize("places", PAIRS, ids=str)
def test_sqlite_in_wal_mode_passes_to_another_front_when_its_user_is_killed(on, places):
    user, neighbour, other = on(*places[:2]), on(*places[:2]), on(*places[2:])
    database = user.keep(sqlite3.connect, "db", isolation_level=None)
    for statement in ("pragma journal_mode=wal", "create table t(x)", "insert into t values (1)"):
        user(lambda statement=statement: database.execute(statement).fetchall())
    neighbour(ask, "insert into t values (2)")
    with pytest.raises(sqlite3.OperationalError, match="disk I/O error"):
        other(ask, "insert into t values (3)")
    user.kill()
    assert other(ask, "select x from t") == [(1,), (2,)]


@pytest.mark.parametrize("places", PAIRS, ids=str)
def test_memory_that_its_first_user_has_set_up_as_lmdb_does_is_refused_elsewhere(on, places):
    def join():
        file = os.open("lock.mdb", os.O_CREAT | os.O_RDWR)
        if is_first := error_of(fcntl.lockf, file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1) is None:
            os.ftruncate(file, PAGE)
            store(view := mmap.mmap(file, PAGE), 0, b"mutex")
        fcntl.lockf(file, fcntl.LOCK_SH, 1)
        return view if is_first else mmap.mmap(file, PAGE)

    first, neighbour, other = on(*places[:2]), on(*places[:2]), on(*places[2:])
    for agent in (first, neighbour):
        agent.keep(join)
    assert other(error_of, join) == "EBUSY"
    first.kill()
    assert other(error_of, join) == "EBUSY"
    neighbour.kill()
    assert other(lambda: join()[:5]) == b"mutex"


def test_a_mapping_through_fuse_may_be_larger_than_the_daemons_memory(up, plain):
    def fill(path):
        with open(path, "w+b") as file:
            file.truncate(48 * CHUNK)
            with mmap.mmap(file.fileno(), 0) as view:
                for place in range(0, 48 * CHUNK, PAGE):
                    view[place] = 1
                view.flush()
                return sum(view[::PAGE])

    instance = up("--memory", "16M", access="fuse", nodes=1)
    before = private_bytes(daemon_pid(instance, 0))
    assert plain(fill, instance.mount / "array") == 48 * CHUNK // PAGE
    assert private_bytes(daemon_pid(instance, 0)) - before < 40 * CHUNK
    assert plain(lambda: read(instance.mount / "array").count(1)) == 48 * CHUNK // PAGE
