"""One of several workers that take numbers from a counter in SQLite: JOURNAL_MODE COUNT.

It prints the numbers that it took; no two workers get the same. With `delete` the workers can be
on any nodes. With `wal` they share memory, so as on any network file system they must share a node.
"""

import contextlib
import sqlite3
import sys


def main(journal_mode: str, count: int) -> None:
    connection = sqlite3.connect("queue.db", timeout=60, isolation_level=None)
    with contextlib.closing(connection) as database:
        assert database.execute(f"pragma journal_mode={journal_mode}").fetchone() == (journal_mode,)
        database.execute("create table if not exists taken (number primary key, padding)")
        for _ in range(count):
            database.execute("begin immediate")
            (number,) = database.execute("select count(*) from taken").fetchone()
            database.execute("insert into taken values (?, randomblob(3000))", (number,))
            database.execute("commit")
            print(number)
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
