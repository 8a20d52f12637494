"""The sizes of a folder's objects, in the order of their use.

A file gets its row before it exists, and loses it after it has gone. So a kill leaves at worst a
row with no file, which is evicted in its turn. A volume's commits keep that order too. Other file
systems may lose any writes with the power, so there each boot begins with a check of the index, and
a search for files with no row.

Reads never need the index, and one that is damaged or missing is made again from the files.
"""

import contextlib
import errno
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from ._pins import Pins

T = TypeVar("T")
Survey = Callable[[Callable[[str], bool]], Iterable[tuple[str, int]]]

_BLOCK = 4096
_NEARLY_FULL_BYTES = 1 << 20
_LOG = ("-wal", "-shm")
_NOT_DAMAGE = ("unable to open", "readonly", "locked")
_NAMED = "WHERE hash = ? AND name = ?"
_CHARGE = f"(max({{}}.nbytes, 1) + {_BLOCK - 1}) / {_BLOCK} * {_BLOCK}"  # charge(), of a row
_RECOUNT = (
    "UPDATE totals SET (nobjects, nbytes) = "
    f"(SELECT count(*), coalesce(sum({_CHARGE.format('objects')}), 0) FROM objects)"
)
_SCHEMA = (
    "CREATE TABLE objects (used INTEGER PRIMARY KEY, name BLOB, nbytes INTEGER, hash INTEGER)",
    # Names are random, so each change rewrites a page of this. Hashes take a sixth of the pages.
    "CREATE INDEX by_hash ON objects (hash)",
    "CREATE TABLE totals (nobjects INTEGER, nbytes INTEGER, boot TEXT)",
    "INSERT INTO totals VALUES (0, 0, NULL)",
    *(
        f"CREATE TRIGGER on_{event} AFTER {event} ON objects BEGIN UPDATE totals SET nobjects = "
        f"nobjects {sign} 1, nbytes = nbytes {sign} {_CHARGE.format(row)}; END"
        for event, row, sign in (("insert", "new", "+"), ("delete", "old", "-"))
    ),
    "PRAGMA user_version = 1",
)


def charge(nbytes: int) -> int:
    """What a file counts for against the bound."""
    return -(-max(nbytes, 1) // _BLOCK) * _BLOCK


def _sought(name: str) -> tuple[int, bytes]:
    """The parameters of _NAMED."""
    text = os.fsencode(name)
    return zlib.crc32(text) - (1 << 31), text


class Rows:
    """The index, within a transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def totals(self) -> tuple[int, int]:
        """The count of objects, and the sum of their charges."""
        nobjects, nbytes = self._db.execute("SELECT nobjects, nbytes FROM totals").fetchone()
        return nobjects, nbytes

    def size(self, name: str) -> int | None:
        row = self._db.execute(f"SELECT nbytes FROM objects {_NAMED}", _sought(name))
        return next((nbytes for (nbytes,) in row.fetchall()), None)

    def add(self, sizes: Iterable[tuple[str, int]]) -> None:
        """None of them may have a row. The last becomes the most recently used."""
        rows = [(*_sought(name), nbytes) for name, nbytes in sizes]
        self._db.executemany("INSERT INTO objects (hash, name, nbytes) VALUES (?, ?, ?)", rows)

    def touch(self, name: str) -> bool:
        """Returns whether it has a row."""
        update = f"UPDATE objects SET used = (SELECT max(used) FROM objects) + 1 {_NAMED}"
        return self._db.execute(update, _sought(name)).rowcount > 0

    def remove(self, names: Iterable[str]) -> None:
        self._db.executemany(f"DELETE FROM objects {_NAMED}", map(_sought, names))

    def oldest(self) -> Iterator[tuple[str, int]]:
        query, used = "SELECT * FROM objects WHERE used > ? ORDER BY used LIMIT 64", -1
        while rows := self._db.execute(query, (used,)).fetchall():
            used = rows[-1][0]
            yield from ((os.fsdecode(name), nbytes) for _, name, nbytes, _ in rows)


class Index:
    def __init__(self, path: Path, pins: Pins, survey: Survey, on_volume: bool) -> None:
        """`survey` gives the files, oldest first, for which its argument is true."""
        self._path, self._pins, self._survey, self._on_volume = path, pins, survey, on_volume
        self.lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._inode = self._ndisconnects = 0
        self._log_inodes: list[int] = []

    def run(self, work: Callable[[Rows], T]) -> T:
        """In a transaction. After damage it is run again, on a new index."""
        with self.lock:
            return self._pins.alone(lambda: self._run(work))

    def _run(self, work: Callable[[Rows], T]) -> T:
        try:
            return self._try(work)
        except sqlite3.DatabaseError as error:
            self._raise_if_full(error)
        try:  # the disk may have been full for a moment, or somebody may have deleted the index
            return self._try(work)
        except sqlite3.DatabaseError as error:
            self._raise_if_full(error)
            if any(words in str(error) for words in _NOT_DAMAGE):
                raise OSError(errno.EIO, str(error), str(self._path)) from None
        self._delete()
        try:
            return self._try(work)
        except sqlite3.DatabaseError as error:
            self._raise_if_full(error)
            raise OSError(errno.EIO, str(error), str(self._path)) from None

    def epoch(self) -> tuple[int, int]:
        """Changes if the index is made again, and at each disconnection: until then, the number of
        the open inode cannot be reused."""
        return self._find_inode(), self._ndisconnects

    def _raise_if_full(self, error: sqlite3.DatabaseError) -> None:
        """SQLite hides errno, and reports a lack of room for its log as any other I/O error."""
        self.disconnect()
        usage = os.statvfs(self._path.parent)
        if "full" in str(error) or usage.f_bavail * usage.f_frsize < _NEARLY_FULL_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path)) from None

    def _delete(self) -> None:
        for suffix in (*_LOG, "-journal", ""):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def _try(self, work: Callable[[Rows], T]) -> T:
        os.statvfs(self._path.parent)  # with the daemon gone, SQLite's mapping could be a SIGBUS
        if self._db and self._inode != self._find_inode():
            self.disconnect()
        if self._db and (0 in self._log_inodes or self._log_inodes != self._find_log()):
            self._delete()  # or each process would have a log of its own
            self.disconnect()
        if not self._db:
            self._inode = self._find_inode() or self._create()
            self._db = self._connect()
            self._log_inodes = self._find_log()
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            return work(Rows(self._db))

    def _find_inode(self, suffix: str = "") -> int:
        try:
            return os.stat(f"{self._path}{suffix}").st_ino
        except FileNotFoundError:
            return 0

    def _find_log(self) -> list[int]:
        return list(map(self._find_inode, _LOG if self._on_volume else ()))

    def _create(self) -> int:
        """Returns its inode. A file of SQLite's making would let no other user write to it."""
        self._delete()
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            return os.fstat(fd).st_ino
        finally:
            os.close(fd)

    def _connect(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as undo:
            db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            undo.callback(db.close)
            db.execute("PRAGMA synchronous = OFF")
            # WAL has the fewest writes. But it stores through a mapping, and on some other file
            # systems that is a SIGBUS when they are full.
            db.execute(f"PRAGMA journal_mode = {'WAL' if self._on_volume else 'PERSIST'}")
            db.execute("PRAGMA secure_delete = OFF")
            with db:
                db.execute("BEGIN IMMEDIATE")
                self._complete(db)
            undo.pop_all()
        return db

    def _complete(self, db: sqlite3.Connection) -> None:
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            for statement in _SCHEMA:
                db.execute(statement)
        boot = "" if self._on_volume else Path("/proc/sys/kernel/random/boot_id").read_text()
        if db.execute("UPDATE totals SET boot = ? WHERE boot IS NOT ?", (boot, boot)).rowcount:
            if db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                raise sqlite3.DatabaseError("the index is damaged")
            db.execute(_RECOUNT)
            rows = Rows(db)
            rows.add(self._survey(lambda name: rows.size(name) is None))

    def disconnect(self) -> None:
        """Needs the lock. The next transaction connects again."""
        self._ndisconnects += 1
        db, self._db = self._db, None
        if db:
            db.close()
