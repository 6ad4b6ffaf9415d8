import io

import numpy as np
from PIL import Image

from reid.data.masks import BACK, FRONT, LEFT, RIGHT, TOP
from reid.data.shards import Shard
from reid.ingest.stored_attributes import load_attributes
from reid.ingest.synthetic import SyntheticSize, open_synthetic


def test_open_synthetic_nests_smaller_sizes_in_larger(workspace_root):
    small, large = (
        open_synthetic(workspace_root, SyntheticSize(4, 3, 2)),
        open_synthetic(workspace_root, SyntheticSize(4, 5, 2)),
    )
    assert small.record.train_counts[:2] == (4, 8)
    assert large.record.splits["test"].counts == (5, 10, 5, 5)
    assert small.record.train_fingerprint == large.record.train_fingerprint
    assert set(small.index["hash"].to_pylist()) < set(large.index["hash"].to_pylist())


def test_synthetic_masks_label_sides_in_vehicle_coordinates(workspace_root):
    dataset = open_synthetic(workspace_root, SyntheticSize(12, 2, 8))
    shard = Shard(dataset.open_images().list_shard_files(dataset.train_rows)[0])
    assert 0 < shard.read_column("brightness").count(0) < len(shard) / 3
    sides = []
    for row, encoded in enumerate(shard.read_column("mask")):
        mask = np.asarray(Image.open(io.BytesIO(encoded)))
        assert mask.shape[::-1] == Image.open(io.BytesIO(shard[row])).size
        assert {0, TOP} < set(mask.ravel())
        centers = {view: np.argwhere(mask == view).mean(0) for view in range(1, 6) if (mask == view).mean() > 0.04}
        for side in centers.keys() & {LEFT, RIGHT}:
            for end in centers.keys() & {FRONT, BACK}:
                # With its front to the viewer's right, a vehicle shows its right side.
                heading_right = (centers[end][1] > centers[side][1]) == (end == FRONT)
                sides.append(side)
                assert heading_right == (side == RIGHT)
    assert set(sides) == {LEFT, RIGHT}


def test_synthetic_attributes_describe_images_with_or_without_stored_table(workspace_root):
    dataset = open_synthetic(workspace_root, SyntheticSize(12, 2, 4))
    attributes, index = dataset.attributes.to_pydict(), dataset.index.to_pydict()
    is_night = np.array(attributes["time_of_day"]) == "night"
    mean_values = np.array(
        [np.mean(Image.open(io.BytesIO(dataset.open_images()[row]))) for row in range(len(is_night))]
    )
    assert mean_values[is_night].max() < mean_values[~is_night].min()
    assert np.corrcoef(attributes["altitude"], index["width"])[0, 1] < -0.3
    assert len(set(zip(index["identity"], attributes["model"], strict=True))) == 14 > len(set(attributes["model"])) > 1

    (dataset.directory / "attributes.parquet").delete()
    assert open_synthetic(workspace_root, SyntheticSize(12, 2, 4)).attributes.to_pydict() == attributes
    assert load_attributes(workspace_root, f"datasets/{dataset.record.folder}/index.parquet").to_pydict() == attributes
