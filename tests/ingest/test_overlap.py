"""Byte-identical images that are filed under different identities."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from reid.data.dataset import Dataset
from reid.errors import UserError
from tests.helpers import TINY, create_two_camera_rows, format_set_options, run_cli, save_image, write_csv


def get_hashes(dataset, rows):
    return set(dataset.index["hash"].take(rows).to_pylist())


@pytest.fixture
def duplicated_directories(tmp_path):
    """20 identities, in 10 pairs that have the same images."""
    for vehicle in range(10):
        for index in range(3):
            for prefix in ("a", "b"):
                save_image(tmp_path / f"crops/{prefix}{vehicle}/{index}.jpg", (vehicle, index))
    return tmp_path / "crops"


@pytest.mark.parametrize("amount", [0.2, 5])
def test_holdout_keeps_identical_images_on_one_side(duplicated_directories, workspace, workspace_root, amount):
    summary = run_cli("data", "import", duplicated_directories, "--name", "own", "--holdout", amount, "--json").json
    assert (summary["splits"]["test"]["identities"], summary["splits"]["test"]["overlap"]) == (4, 0)
    dataset = Dataset.open(workspace_root, "own")
    assert get_hashes(dataset, dataset.train_rows).isdisjoint(get_hashes(dataset, dataset.get_protocol("test").rows))
    for row, entry in enumerate(dataset.index.to_pylist()):
        assert dataset.open_images()[row] == (duplicated_directories / entry["name"]).read_bytes()
        assert pq.read_table((dataset.directory / entry["shard"]).path)["split"].unique().to_pylist() == [
            entry["split"]
        ]
    stored_names = {file.name for file in workspace.glob("datasets/*/*")}
    assert stored_names == {"index.parquet", "protocols.parquet", *dataset.index["shard"].to_pylist()}


def test_with_validation_keeps_identical_images_on_one_side(duplicated_directories, workspace_root):
    run_cli("data", "import", duplicated_directories, "--name", "own", "--holdout", 0).check()
    dataset = Dataset.open(workspace_root, "own").with_validation(6)
    validation_hashes = get_hashes(dataset, dataset.get_protocol("validation").rows)
    assert len(validation_hashes) == 9
    assert validation_hashes.isdisjoint(get_hashes(dataset, dataset.train_rows))


@pytest.fixture
def overlapping_rows(tmp_path):
    """The first training image is a copy of the last gallery image."""
    rows = create_two_camera_rows(tmp_path)
    shutil.copy(tmp_path / rows[-1]["path"], tmp_path / rows[0]["path"])
    return rows


def import_rows(tmp_path, rows, name, *options):
    return run_cli("data", "import", write_csv(tmp_path / "labels.csv", rows), "--name", name, "--json", *options)


def test_import_rejects_overlap_in_own_split_unless_dropped(tmp_path, overlapping_rows, workspace):
    message = import_rows(tmp_path, overlapping_rows, "cars").user_error
    assert overlapping_rows[0]["path"] in message and "--drop-overlap" in message
    assert not workspace.exists()
    summary = import_rows(tmp_path, overlapping_rows, "cars", "--drop-overlap").json
    assert summary["fingerprint"] == import_rows(tmp_path, overlapping_rows[1:], "clean").json["fingerprint"]


def test_import_drops_validation_images_that_are_in_test(tmp_path, overlapping_rows):
    rows = [row | {"split": "val"} for row in overlapping_rows[:4]] + overlapping_rows[4:]
    assert "--drop-overlap" in import_rows(tmp_path, rows, "cars").user_error
    splits = import_rows(tmp_path, rows, "cars", "--drop-overlap").json["splits"]
    assert (splits["val"]["images"], splits["test"]["images"]) == (3, 6)


def test_stored_dataset_with_overlap_is_rejected_until_dropped(
    tmp_path, overlapping_rows, workspace, workspace_root, monkeypatch
):
    with monkeypatch.context() as patch:  # The first release stored such datasets, with no count of the overlap.
        patch.setattr(Dataset, "validate_no_overlap", lambda *_: None)
        import_rows(tmp_path, overlapping_rows, "cars").check()
    record = json.loads((workspace / "datasets/cars.json").read_text())
    del record["splits"]["test"]["overlap"]
    (workspace / "datasets/cars.json").write_text(json.dumps(record))
    assert Dataset.open(workspace_root, "cars").record.splits["test"].overlap == 1
    with pytest.raises(UserError, match="reid data drop-overlap cars"):
        Dataset.open(workspace_root, "cars").validate_no_overlap()
    settings = format_set_options({key: value for key, value in TINY.items() if not key.startswith("synthetic")})
    assert "drop-overlap" in run_cli("train", "--dataset", "cars", "--method", "baseline", *settings).user_error

    summary = run_cli("data", "drop-overlap", "cars", "--json").json
    assert summary["fingerprint"] == import_rows(tmp_path, overlapping_rows[1:], "clean").json["fingerprint"]
    dataset = Dataset.open(workspace_root, "cars")
    assert (len(dataset.train_rows), len(dataset.find_overlap())) == (11, 0)


def test_import_keeps_benchmark_protocol_and_counts_overlap(tmp_path, workspace_root):
    for directory, names in {"image_train": ["1_c1", "2_c1"], "image_query": ["3_c1"], "image_test": ["3_c2"]}.items():
        for name in names:
            save_image(tmp_path / "VeRi" / directory / f"{name}_0.jpg", "same" if name in ("1_c1", "3_c2") else name)
    result = run_cli("data", "import", tmp_path / "VeRi", "--name", "veri").check()
    assert "1 images of 'test' are byte-identical to training images" in result.out
    dataset = Dataset.open(workspace_root, "veri")
    dataset.validate_no_overlap()
    assert (len(dataset.train_rows), dataset.record.splits["test"].overlap) == (2, 1)
