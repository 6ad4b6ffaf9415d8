import os
import time

from reid.utils import file_cache


def test_cache_by_file_version_sees_a_rewrite_with_the_same_modification_time(tmp_path, monkeypatch):
    file, reads = tmp_path / "weights", []
    read_text = file_cache.cache_by_file_version(lambda path: reads.append(path) or path.read_text())

    def write_and_read(text):
        file.write_text(text)
        os.utime(file, ns=(0, 0))
        return read_text(file), read_text(file)

    assert (write_and_read("a"), write_and_read("b")) == (("a", "a"), ("b", "b"))
    monkeypatch.setattr(file_cache, "TIMESTAMP_RESOLUTION_SECONDS", -1)  # Every file now counts as settled.
    reads.clear()
    assert write_and_read("c") == ("c", "c")
    time.sleep(0.05)
    assert (write_and_read("d"), len(reads)) == (("d", "d"), 2)
