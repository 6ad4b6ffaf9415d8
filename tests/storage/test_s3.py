"""Atomic writes and consistent reads, against moto's S3 server on loopback."""

import logging
from unittest import mock

import pytest

from reid.storage.paths import StoragePath


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def file(endpoint, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = f"endpoint_override={endpoint}&scheme=http&region=us-east-1&allow_bucket_creation=true"
    directory = StoragePath.from_uri(f"s3://bucket/{tmp_path.name}?{options}")
    directory.filesystem.create_dir("bucket")
    (directory / "file").write_bytes(b"old content")
    return directory / "file"


def intercept(file, method_name, after_open):
    """Return `file` on a file system that calls `after_open(stream)` whenever `method_name` has opened a stream."""

    def open_stream(*arguments, **options):
        return after_open(getattr(file.filesystem, method_name)(*arguments, **options))

    filesystem = mock.Mock(wraps=file.filesystem, type_name="s3")
    setattr(filesystem, method_name, open_stream)
    return StoragePath(filesystem, file.path)


def test_write_bytes_keeps_old_content_when_interrupted(file):
    def interrupt(stream):
        with stream:  # Arrow publishes the empty stream as it unwinds.
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        intercept(file, "open_output_stream", interrupt).write_bytes(b"new content")
    assert file.read_bytes() == b"old content"
    assert [entry.file.name for entry in file.get_sibling("").list_files()] == ["file"]


@pytest.mark.parametrize("new_content", [b"new and longer content", b"new"])
def test_read_bytes_returns_whole_version_during_rewrite(file, new_content):
    pending_writes = [new_content]

    def rewrite(stream):
        if pending_writes:  # Between Arrow's HEAD and its GET.
            file.write_bytes(pending_writes.pop())
        return stream

    assert intercept(file, "open_input_file", rewrite).read_bytes() == new_content
