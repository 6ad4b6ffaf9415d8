import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reid.data.shards import Shard, write_shard
from reid.errors import UserError


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.binary(min_size=1, max_size=8), st.sampled_from([1, 3, 200_000])), min_size=1, max_size=9))
def test_shard_matches_parquet_reader(workspace_root, patterns):
    images = [pattern * repeat_count for pattern, repeat_count in patterns]
    write_shard(workspace_root / "shard", images, {"number": range(len(images))})
    shard = Shard(workspace_root / "shard")
    assert [shard[row] for row in range(len(shard))] == images
    assert pq.read_table((workspace_root / "shard").path)["image"].to_pylist() == images


def test_shard_rejects_image_with_wrong_checksum(workspace_root, workspace):
    write_shard(workspace_root / "shard", [b"first image", b"second image"], {})
    (workspace / "shard").write_bytes((workspace / "shard").read_bytes().replace(b"second", b"secant"))
    shard = Shard(workspace_root / "shard")
    assert shard[0] == b"first image"
    with pytest.raises(UserError, match="damaged"):
        shard[1]


def test_shard_rejects_truncated_file(workspace_root, workspace):
    write_shard(workspace_root / "shard", [b"image"], {})
    (workspace / "shard").write_bytes((workspace / "shard").read_bytes()[:-9])
    with pytest.raises(UserError, match="shard is missing or damaged"):
        Shard(workspace_root / "shard")
