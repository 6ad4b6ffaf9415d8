import random
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from reid.data.dataset import Dataset
from reid.data.images import decode_image
from reid.data.protocol import encode_exclusion_groups
from reid.ingest import scan, shard_writer
from tests.helpers import create_two_camera_rows, run_cli, save_image, snapshot_directory, write_csv


@pytest.fixture
def rows(tmp_path):
    return create_two_camera_rows(tmp_path)


def import_rows(tmp_path, rows, *options, name="cars"):
    return run_cli("data", "import", write_csv(tmp_path / "labels.csv", rows), "--name", name, "--json", *options)


def get_identities(dataset, rows):
    return set(dataset.index["identity"].take(rows).to_pylist())


def test_import_stores_original_bytes_once(tmp_path, rows, workspace):
    summary = import_rows(tmp_path, rows + rows[:3]).json
    assert summary["train"] == {"identities": 6, "images": 12}
    assert summary["splits"]["test"]["rule"] == "camera"
    shards = [file for file in workspace.glob("datasets/*/*.parquet") if file.stem not in ("index", "protocols")]
    stored = [
        (row["image"], row["identity"], row["camera"]) for file in shards for row in pq.read_table(file).to_pylist()
    ]
    assert sorted(stored) == sorted(
        ((tmp_path / row["path"]).read_bytes(), row["identity"], row["camera"]) for row in rows
    )


def test_import_keeps_rows_aligned_across_shards_and_processes(tmp_path, workspace_root, monkeypatch):
    monkeypatch.setattr(shard_writer, "SHARD_IMAGES", 7)
    monkeypatch.setattr(scan, "TASK_IMAGES", 3)
    assert import_rows(tmp_path, create_two_camera_rows(tmp_path, 20, 6)).code == 0
    dataset = Dataset.open(workspace_root, "cars")
    assert len(dataset.index["shard"].unique()) == 8
    for row, name in enumerate(dataset.index["name"].to_pylist()):
        assert dataset.open_images()[row] == (tmp_path / name).read_bytes()


@pytest.mark.parametrize("columns", [("camera", "split"), ("camera",), ()])
def test_import_fingerprint_ignores_row_order_and_file_names(tmp_path, rows, columns):
    rows = [{key: row[key] for key in ("path", "identity", *columns)} for row in rows]
    first = import_rows(tmp_path, rows).json
    random.Random(0).shuffle(rows)
    for index, row in enumerate(rows):
        row["path"] = shutil.copy(tmp_path / row["path"], tmp_path / f"{index}.jpg").name
    assert import_rows(tmp_path, rows, name="again").json["fingerprint"] == first["fingerprint"]


def test_import_lists_all_bad_images_and_leaves_workspace_unchanged(tmp_path, rows, workspace):
    (tmp_path / rows[0]["path"]).unlink()
    (tmp_path / rows[3]["path"]).write_bytes(b"")
    truncated_file = tmp_path / rows[5]["path"]
    truncated_file.write_bytes(truncated_file.read_bytes()[:-30])
    message = import_rows(tmp_path, rows).user_error
    for row, problem in ((0, "missing"), (3, "empty"), (5, "cut off")):
        assert f"{rows[row]['path']}: {problem}" in message
    assert not workspace.exists()

    summary = import_rows(tmp_path, rows, "--skip-bad").json
    assert summary["train"]["images"] == 9
    assert run_cli("data", "show", "cars", "--json").json["skipped"].keys() == {rows[n]["path"] for n in (0, 3, 5)}


def test_import_rejects_identity_in_training_and_test(tmp_path, rows):
    rows[0]["identity"] = "car7"
    assert "both training and test would inflate the scores: car7" in import_rows(tmp_path, rows).user_error


def test_import_rejects_file_with_two_identities(tmp_path, rows):
    assert (
        "identity 'car0' and with identity 'x'"
        in import_rows(tmp_path, [*rows, rows[0] | {"identity": "x"}]).user_error
    )


def test_import_rejects_split_without_true_matches(tmp_path, rows):
    assert (
        "one query and one gallery"
        in import_rows(tmp_path, [row for row in rows if row["split"] != "gallery"]).user_error
    )
    renamed = [row | {"identity": row["identity"].upper()} if row["split"] == "query" else row for row in rows]
    assert "No query of the split 'test' has a true match" in import_rows(tmp_path, renamed).user_error


def test_import_counts_unmatched_queries(tmp_path, rows):
    assert import_rows(tmp_path, rows[:-1]).json["splits"]["test"]["unmatched"] == 1


def test_import_requires_replace_for_different_content(tmp_path, rows, workspace):
    first = import_rows(tmp_path, rows).json
    before = snapshot_directory(workspace)
    assert import_rows(tmp_path, rows).json == first
    assert "--replace" in import_rows(tmp_path, rows[2:]).user_error
    assert snapshot_directory(workspace) == before
    assert import_rows(tmp_path, rows[2:], "--replace").json["fingerprint"] != first["fingerprint"]


def test_import_holds_out_single_shot_split_from_directories(tmp_path, workspace_root):
    for vehicle in range(10):
        for index in range(3):
            save_image(tmp_path / f"crops/{vehicle:03}/{index}.{'PNG' if index else 'jpg'}", (vehicle, index))
    save_image(tmp_path / "crops/lonely/0.jpg", "lonely")
    for unrelated_file in ("000/Thumbs.db", "000/._0.jpg", "000/notes.txt"):
        (tmp_path / "crops" / unrelated_file).write_text("")
    summary = run_cli("data", "import", tmp_path / "crops", "--name", "own", "--json").json
    assert any("one image" in note and "lonely" in note for note in summary["notes"])
    assert any("000/notes.txt" in note for note in summary["notes"])

    dataset = Dataset.open(workspace_root, "own")
    ((query, gallery),) = dataset.get_protocol("test").draws
    assert (len(dataset.train_rows), len(query), len(gallery)) == (24, 4, 2)
    assert get_identities(dataset, query) == get_identities(dataset, gallery)
    assert get_identities(dataset, query).isdisjoint(get_identities(dataset, dataset.train_rows))


def test_import_reads_split_directories(tmp_path):
    for split, vehicle in (("Train", "a"), ("Train", "b"), ("query", "c"), ("gallery", "c"), ("gallery", "d")):
        save_image(tmp_path / f"crops/{split}/{vehicle}/0.jpg", (split, vehicle))
    summary = run_cli("data", "import", tmp_path / "crops", "--name", "own", "--json").json
    assert (summary["train"]["identities"], summary["splits"]["test"]["gallery"]) == (2, 2)


def test_import_rejects_nested_directories(tmp_path):
    save_image(tmp_path / "crops/monday/car1/0.jpg")
    assert "identity is unclear" in run_cli("data", "import", tmp_path / "crops", "--name", "own").user_error


def test_import_crops_exact_pixels_from_frames(tmp_path, workspace_root):
    frame = save_image(tmp_path / "frame.jpg", size=(200, 100))
    boxes = {"a": (0, 0, 40, 30), "b": (150, 60, 260, 100)}
    rows = [
        {"path": "frame.jpg", "identity": name, "split": "train"}
        | dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
        for name, box in boxes.items()
    ]
    assert import_rows(tmp_path, rows).code == 0
    images, original = Dataset.open(workspace_root, "cars").open_images(), np.asarray(Image.open(frame))
    assert np.array_equal(decode_image(images[0]), original[:30, :40])
    assert np.array_equal(decode_image(images[1]), original[60:, 150:])
    outside = rows[0] | {"x1": 300, "x2": 340}
    assert "outside the 200 x 100 frame" in import_rows(tmp_path, [*rows, outside], name="other").user_error


def test_import_selects_track_rule_with_one_camera(tmp_path, workspace_root):
    rows = [
        {
            "path": save_image(tmp_path / f"{identity}{track}{index}.jpg").name,
            "identity": identity,
            "camera": "drone",
            "track": track,
        }
        for identity in "abcdef"
        for track in (1, 2)
        for index in range(3)
    ]
    assert import_rows(tmp_path, rows).json["splits"]["test"]["rule"] == "track"
    dataset = Dataset.open(workspace_root, "cars")
    ((query, gallery),) = dataset.get_protocol("test").draws
    assert (len(query), len(gallery)) == (4, 12)
    tracks, codes = np.array(dataset.index["track"].to_pylist()), encode_exclusion_groups(dataset.index, "track")
    assert np.array_equal(tracks[:, None] == tracks, codes[:, None] == codes)


def test_with_validation_removes_identities_from_training(tmp_path, rows, workspace_root):
    import_rows(tmp_path, rows).check()
    original = Dataset.open(workspace_root, "cars")
    dataset = original.with_validation(2)
    holdout = get_identities(dataset, dataset.get_protocol("validation").rows)
    assert len(holdout) == 2
    assert get_identities(dataset, dataset.train_rows) == get_identities(original, original.train_rows) - holdout
    assert dataset.record.train_fingerprint != original.record.train_fingerprint
    assert dataset.record.splits["test"] == original.record.splits["test"]


def test_data_show_reports_sizes_brightness_and_sheet(tmp_path, rows):
    import_rows(tmp_path, rows).check()
    statistics = run_cli("data", "show", "cars", "--json").json
    assert (statistics["width"]["median"], statistics["height"]["max"], statistics["cameras"]) == (24, 20, 2)
    assert sum(statistics["brightness"].values()) == 18
    assert Image.open(statistics["sheet"]).width > 1000
    assert [entry["name"] for entry in run_cli("data", "list", "--json").json] == ["cars"]
