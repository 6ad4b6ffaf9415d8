import json
import os

import pyarrow as pa
import pytest

from reid.errors import UserError
from reid.storage.records import Record


class Note(Record):
    text: str


def test_write_bytes_keeps_old_content_after_failure(workspace_root, workspace, monkeypatch):
    (workspace_root / "file").write_bytes(b"old")

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*file"):
        (workspace_root / "file").write_bytes(b"new")
    assert [(path.name, path.read_bytes()) for path in workspace.iterdir()] == [("file", b"old")]


def test_record_load_rejects_newer_format(workspace_root):
    (workspace_root / "note.json").write_bytes(json.dumps({"format": 99, "other": 1}).encode())
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        Note.load(workspace_root / "note.json")


def test_record_load_names_damaged_file(workspace_root):
    (workspace_root / "note.json").write_bytes(b'{"format": 1, "te')
    with pytest.raises(UserError, match=r"note\.json is damaged"):
        Note.load(workspace_root / "note.json")


def test_read_table_detects_flipped_bit(workspace_root, workspace):
    (workspace_root / "table").write_table(pa.table({"text": [os.urandom(4000)]}))
    content = bytearray((workspace / "table").read_bytes())
    content[1000] ^= 1
    (workspace / "table").write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        (workspace_root / "table").read_table()
