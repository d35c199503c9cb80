import sqlite3
import stat
from contextlib import closing

import pytest

from xinf.cluster import store as store_module
from xinf.cluster.store import MIGRATIONS, Store
from xinf.errors import XinfError


@pytest.fixture
def path(tmp_path):
    with Store(tmp_path / "state.db") as store:
        store.put("launches", "m", "{}")
    return store.path


def test_its_files_are_private(path):
    with Store(path) as store:
        store.put("launches", "n", "{}")
        assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


def test_a_second_supervisor_is_refused(path):
    with Store(path), pytest.raises(XinfError, match="Another xinf server"):
        Store(path)


def test_an_older_file_is_migrated_and_keeps_its_rows(path, monkeypatch):
    later = ("ALTER TABLE launches ADD COLUMN owner TEXT",)
    monkeypatch.setattr(store_module, "MIGRATIONS", (*MIGRATIONS, later))
    for _ in range(2):  # adding the column twice would fail
        with Store(path) as store:
            assert store.read("launches") == {"m": "{}"}


def make_newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (make_newer, "schema version 99"),
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "damaged"),
    ],
    ids=["newer", "foreign", "truncated"],
)
def test_a_file_that_cannot_be_understood_is_refused_and_left_alone(path, spoil, complaint):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(XinfError, match=complaint):
        Store(path)
    assert path.read_bytes() == before
