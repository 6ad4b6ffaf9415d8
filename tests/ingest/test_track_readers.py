"""Miniature trees in each tracking format, with the irregularities of the real downloads."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml

from reid.data.dataset import Dataset
from reid.data.images import decode_image
from tests.helpers import RECIPE, ROOT, run_cli, run_sweep_in_process, write_csv
from tests.ingest.tracking_data import (
    FRAME_COUNT,
    create_frame,
    get_box,
    import_tracks,
    list_boxes,
    write_boxes,
    write_frames,
    write_video,
)

SEQUENCES = ("north", "south")
TRACKER_ROWS = [(*box, 0.9, -1, -1, -1) for box in list_boxes()]


def assert_crops_match_frames(dataset, tolerance=0, expected_count=48):
    images = dataset.open_images()
    assert len(dataset.index) == expected_count
    for row, entry in enumerate(dataset.index.to_pylist()):
        sequence, _, track = entry["identity"].rpartition("/")
        left, top, width, height = get_box(entry["frame"], int(track))
        expected = create_frame(sequence, entry["frame"]).crop((left, top, left + width, top + height))
        assert np.abs(np.asarray(decode_image(images[row]), int) - np.asarray(expected)).mean() <= tolerance


def write_mot_challenge(root):
    for sequence in SEQUENCES:
        write_frames(root / "train" / sequence / "img1", sequence)
        write_boxes(root / "train" / sequence / "gt/gt.txt", [(*box, 1, 1, 1.0) for box in list_boxes()])
        write_boxes(root / "train" / sequence / "det/det.txt", [(1, -1, 5, 5, 20, 20, 0.5, -1, -1, -1)])
    write_frames(root / "test/unlabeled/img1", "unlabeled")
    return root


def write_text_beside_frames(root):
    for sequence in SEQUENCES:
        write_frames(root / sequence, sequence, "frame_{}.png")
        write_boxes(root / f"{sequence}.txt", TRACKER_ROWS)
    return root


def write_text_beside_videos(root):
    for sequence in SEQUENCES:
        write_video(root / f"{sequence}.mkv", sequence)
        write_boxes(root / f"{sequence}.txt", TRACKER_ROWS)
    return root


def write_directory_per_flight(root):
    for sequence in SEQUENCES:
        write_video(root / sequence / "DJI_0001.mkv", sequence)
        write_boxes(root / sequence / "tracks.txt", [(frame - 1, *rest) for frame, *rest in TRACKER_ROWS])
    return root


def write_coco(root, track_key="track_id"):
    content = {"videos": [], "images": [], "annotations": [], "categories": [{"id": 7, "name": "Car"}]}
    for video_id, sequence in enumerate(SEQUENCES):
        write_frames(root / "images" / sequence, sequence)
        content["videos"].append({"id": video_id, "name": sequence})
        for frame in range(1, FRAME_COUNT + 1):
            file_name = f"{sequence}\\{frame:06}.png"
            image = {"id": 100 * video_id + frame, "video_id": video_id, "frame_id": frame - 1, "file_name": file_name}
            content["images"].append(image)
        for frame, track, *box in list_boxes():
            labels = (
                {"attributes": {"track_id": track, "occluded": False}}
                if track_key == "attributes"
                else {track_key: track}
            )
            content["annotations"].append({"image_id": 100 * video_id + frame, "category_id": 7, "bbox": box, **labels})
    (root / "annotations").mkdir()
    (root / "annotations/instances_default.json").write_text(json.dumps(content))
    return root


def build_table_rows(root, identity_header, sequence_header):
    headers = ("frame", identity_header, "x", "y", "w", "h")
    rows = []
    for sequence in SEQUENCES:
        write_frames(root / sequence, sequence)
        for box in list_boxes():
            rows.append(
                {"path": f"{sequence}/{box[0]:06}.png", sequence_header: sequence}
                | dict(zip(headers, box, strict=True))
            )
    return rows


def write_table_of_frames(root):
    return write_csv(root / "tracks.csv", build_table_rows(root, "track_id", "sequence"))


def write_table_of_videos(root):
    rows = [row | {"path": f"{row['video']}.mkv"} for row in build_table_rows(root, "track_id", "video")]
    for sequence in SEQUENCES:
        write_video(root / f"{sequence}.mkv", sequence)
    return write_csv(root / "tracks.csv", rows)


@pytest.mark.parametrize(
    ("write_source", "expected_format"),
    [
        (write_mot_challenge, "mot"),
        (write_text_beside_frames, "mot"),
        (write_text_beside_videos, "mot"),
        (write_directory_per_flight, "mot"),
        (write_coco, "coco"),
        (lambda root: write_coco(root, "instance_id"), "coco"),
        (lambda root: write_coco(root, "attributes") / "annotations/instances_default.json", "coco"),
        (write_table_of_frames, "csv"),
        (write_table_of_videos, "csv"),
    ],
)
def test_import_crops_each_track_of_each_sequence(tmp_path, workspace_root, write_source, expected_format):
    summary = import_tracks(write_source(tmp_path / "source")).json
    split = summary["splits"]["test"]
    assert (summary["format"], split["rule"], split["min_frame_gap"]) == (expected_format, "frame", 3)
    assert (summary["train"]["identities"], split["identities"]) == (4, 2)
    assert_crops_match_frames(Dataset.open(workspace_root, "tracks"))


@pytest.mark.parametrize(
    ("separator", "header", "convert_row"),
    [
        (" ", "", lambda row: [f"{value:.18e}" for value in row]),
        (";", "\ufeff", lambda row: [str(float(value)).replace(".", ",") for value in row]),
        ("\t", "Tracker results\n\n", lambda row: row[:6]),
        (", ", "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n", lambda row: row),
        (" ", "# frame id x y w h\n", lambda row: row[:6]),
        (",", "", lambda row: (*row[:6], 0, -1, -1, -1)),
        (
            ",",
            "ID,label,Frame,x1,y1,x2,y2\n",
            lambda row: (row[1], "car", row[0], *row[2:4], row[2] + row[4], row[3] + row[5]),
        ),
    ],
)
def test_read_mot_accepts_text_as_trackers_write_it(tmp_path, workspace_root, separator, header, convert_row):
    write_frames(tmp_path / "frames", "north")
    file = write_boxes(tmp_path / "north.txt", map(convert_row, TRACKER_ROWS), separator, header)
    import_tracks(file, "--holdout", 0).check()
    assert_crops_match_frames(Dataset.open(workspace_root, "tracks"), expected_count=24)


@pytest.mark.parametrize("rotation", [0, 90])
def test_read_mot_decodes_h264_upright_and_in_display_order(tmp_path, workspace_root, rotation):
    write_video(tmp_path / "videos/flight.mp4", "north", "libx264", "yuv420p", rotation)
    file = write_boxes(tmp_path / "north.txt", TRACKER_ROWS)
    import_tracks(file, "--root", tmp_path / "videos/flight.mp4", "--holdout", 0).check()
    assert_crops_match_frames(Dataset.open(workspace_root, "tracks"), tolerance=8, expected_count=24)


def test_read_mot_lists_frames_past_end_of_video(tmp_path):
    root = write_text_beside_videos(tmp_path / "source")
    write_boxes(root / "north.txt", [*TRACKER_ROWS, (12, 1, 5, 5, 20, 20, 0.9, -1, -1, -1)])
    assert "north.mkv frame 12 (5, 5, 25, 25): past the end of the video, which has 8" in import_tracks(root).user_error
    assert len(import_tracks(root, "--skip-bad").json["skipped"]) == 1
    (root / "south.mkv").write_text("ffconcat version 1.0\nfile north.mkv\n")
    assert "not decodable as video" in import_tracks(root, name="other").user_error


def test_read_mot_requires_first_frame_if_files_count_from_zero(tmp_path, workspace_root):
    write_frames(tmp_path / "north", "north", first_number=0)
    file = write_boxes(tmp_path / "north.txt", [row for row in TRACKER_ROWS if row[0] < FRAME_COUNT])
    assert "--first-frame 1" in import_tracks(file).user_error
    import_tracks(file, "--first-frame", 1, "--holdout", 0).check()
    assert_crops_match_frames(Dataset.open(workspace_root, "tracks"), expected_count=21)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (
            [*TRACKER_ROWS, (1, 2, 3), (1, 2, "x", 4, 5, 6)],
            "line 25: 3 values, but 10 are expected.\n  line 26: 'x' is not",
        ),
        ([(frame, track, x, y, x + w, y + h) for frame, track, x, y, w, h in list_boxes()], "right and bottom"),
        ([(1, 1, "nan", *TRACKER_ROWS[0][3:]), *TRACKER_ROWS], "line 1: 'nan' is not a number"),
        ([(*row[:2], 0.1, 0.1, 0.3, 0.3) for row in TRACKER_ROWS], "fractions"),
        ([(row[0], -1, *row[2:]) for row in TRACKER_ROWS], "24 with no track"),
        ([(*box, 1, box[1], 1) for box in list_boxes()], "1 (8 boxes), 2 (8 boxes), 3 (8 boxes)"),
    ],
)
def test_read_mot_names_cause_of_invalid_labels(tmp_path, rows, cause):
    write_frames(tmp_path / "north", "north")
    assert cause in import_tracks(write_boxes(tmp_path / "north.txt", rows)).user_error


def test_read_mot_selects_classes_by_cvat_names_or_option(tmp_path):
    write_frames(tmp_path / "north/img1", "north")
    write_boxes(tmp_path / "north/gt/gt.txt", [(*box, 1, box[1], 1) for box in list_boxes()])
    assert import_tracks(tmp_path / "north", "--holdout", 0, "--classes", "3").json["train"]["identities"] == 1
    (tmp_path / "north/gt/labels.txt").write_text("person\nCar\npickup truck\n")
    summary = import_tracks(tmp_path / "north", "--holdout", 0, name="named").json
    assert summary["train"]["identities"] == 2
    assert "8 of the class 'person'" in summary["notes"][1]


def test_read_visdrone_counts_what_each_rule_removes(tmp_path, workspace_root):
    other_rows = [
        (1, 0, 0, 0, 90, 60, 0, 0, 0, 0),  # An ignored region.
        (1, 8, 5, 40, 20, 20, 0, 4, 0, 0),  # A car with the score 0.
        (1, 9, 30, 40, 20, 20, 1, 1, 0, 0),  # A pedestrian.
        (1, 10, 90, 40, 30, 20, 1, 4, 1, 0),  # Only 6 pixels are inside the frame.
        (1, 11, 5, 5, 0, 20, 1, 4, 0, 0),
    ]
    for split, sequence in (("train", "north"), ("val", "south")):
        root = tmp_path / f"VisDrone/VisDrone2019-MOT-{split}"
        write_frames(root / "sequences" / sequence, sequence, "{:07}.png")
        rows = [(*box, 1, (4, 5, 9)[box[1] - 1], 0, box[1] - 1) for box in list_boxes()]
        write_boxes(root / f"annotations/{sequence}.txt", rows + other_rows)
    summary = import_tracks(tmp_path / "VisDrone", "--frame-stride", 2).json
    assert (summary["format"], summary["train"], summary["splits"]["test"]["images"]) == (
        "visdrone",
        {"identities": 3, "images": 12},
        12,
    )
    assert set(summary["notes"][1].split("\n  ")) == {
        "Kept 24 of 58 boxes. Removed:",
        "24 between sampled frames (--frame-stride 2)",
        "4 that the labels mark as ignored",
        "2 of the class 'pedestrian' (--classes)",
        "2 with a side under 12 px (--min-box-size)",
        "2 with no area inside the frame",
    }
    dataset = Dataset.open(workspace_root, "tracks")
    assert_crops_match_frames(dataset, expected_count=24)
    pairs = set(zip(*dataset.attributes.select(["class", "occlusion"]).to_pydict().values(), strict=True))
    assert pairs == {("car", "none"), ("van", "partial"), ("bus", "heavy")}


def write_uavdt(root):
    attribute_files = {
        "M0101": ("train/M0101_attr.txt", "1,0,0,1,0,0,1,1,0,0"),
        "M0701": ("test/M0701 _attr.txt", "0,0,1,0,0,1,0,0,1,1\r\n"),
        "M0205": ("test/M0205_attr.txt", "0,1,0,0,1,0,1,0,0,0"),
    }
    for sequence, (name, flags) in attribute_files.items():
        write_frames(root / "UAV-benchmark-M" / sequence, sequence, "img{:06}.png")
        labels = root / "UAV-benchmark-MOTD_v1.0/GT"
        rows = [(*box, 1, 4, box[1]) for box in list_boxes()] + [(1, 9, 0, 35, 90, 28, 1, 1, 1)]
        write_boxes(labels / f"{sequence}_gt_whole.txt", rows)
        write_boxes(labels / f"{sequence}_gt.txt", [(*box, 1, 1, -1) for box in list_boxes(1)])
        write_boxes(labels / f"{sequence}_gt_ignore.txt", [(1, 1, 0, 35, 96, 29, 1, -1, -1)])
        write_boxes(root / "M_attr" / name, [], header=flags)
    return root


def test_read_uavdt_uses_official_split_and_sequence_attributes(tmp_path, workspace_root):
    root = write_uavdt(tmp_path / "UAVDT")
    summary = import_tracks(root).json
    assert (summary["format"], summary["train"]["identities"], summary["splits"]["test"]["identities"]) == (
        "uavdt",
        3,
        6,
    )
    dataset = Dataset.open(workspace_root, "tracks")
    assert_crops_match_frames(dataset, expected_count=72)
    columns = dataset.attributes.select(["sequence", "weather", "altitude", "view", "occlusion"]).to_pydict().values()
    assert set(zip(dataset.index["split"].to_pylist(), *columns, strict=True)) == {
        ("train", "M0101", "daylight", "low", "front+side", "small"),
        ("test", "M0701", "fog", "high", "bird", "small"),
        ("test", "M0205", "night", "medium", "front", "small"),
    }
    shutil.rmtree(root / "M_attr")
    assert "separate download" in import_tracks(root).user_error


@pytest.mark.slow
def test_real_weather_sweep_reports_scores_by_uavdt_weather(tmp_path, workspace):
    import_tracks(write_uavdt(tmp_path / "UAVDT"), name="uavdt").check()
    sweep = yaml.safe_load((ROOT / "sweeps/real-weather.yaml").read_text())
    sweep["grid"]["seed"] = [0]
    sweep["set"] |= RECIPE | {"backbone": "test_resnet", "batch_identities": 2, "batch_instances": 4, "epochs": 1}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(sweep))
    run_sweep_in_process(tmp_path / "study.yaml", workspace)
    run_cli("report", "study", "--by", "weather").check()
    with (workspace / "sweeps/study/report/scores_by_weather.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    assert [sum(weather in row for row in rows) for weather in ("fog", "night")] == [5, 5]


def test_read_mot_rejects_truncated_video(tmp_path):
    write_video(tmp_path / "north.mp4", "north", "libx264", "yuv420p")
    (tmp_path / "north.mp4").write_bytes((tmp_path / "north.mp4").read_bytes()[:1500])
    file = write_boxes(tmp_path / "north.txt", TRACKER_ROWS)
    assert "not decodable as video" in import_tracks(file, "--holdout", 0).user_error


def test_read_coco_rejects_detections_without_tracks(tmp_path):
    assert "has a track_id" in import_tracks(write_coco(tmp_path / "source", "detection")).user_error


@pytest.mark.parametrize("sequence_header", ["camera", "sequence"])
def test_read_csv_requires_identity_scope_if_numbers_restart(tmp_path, sequence_header):
    file = write_csv(tmp_path / "tracks.csv", build_table_rows(tmp_path, "identity", sequence_header))
    command = ("data", "import", file, "--holdout", 0, "--json", "--name")
    assert "--identity-scope sequence" in run_cli(*command, "unknown").user_error
    for scope, identity_count in {"global": 3, "sequence": 6}.items():
        assert run_cli(*command, scope, "--identity-scope", scope).json["train"]["identities"] == identity_count


def test_import_weather_copy_crops_frames_with_clean_boxes(tmp_path, workspace_root):
    import_tracks(write_text_beside_frames(tmp_path / "clean")).check()
    for sequence in SEQUENCES:
        write_frames(tmp_path / "glare" / sequence, f"{sequence} in glare", "frame_{}.png")
    command = ("data", "import", tmp_path / "glare", "--name", "tracks", "--weather", "Glare", "--json")
    assert run_cli(*command).json["weather_copies"] == ["glare"]
    dataset = Dataset.open(workspace_root, "tracks")
    for row, entry in enumerate(dataset.index.to_pylist()):
        box = [entry[side] for side in ("left", "top", "right", "bottom")]
        expected = create_frame(f"{entry['sequence']} in glare", entry["frame"]).crop(box)
        assert np.array_equal(decode_image(dataset.open_weather_copy("glare")[row]), expected)
    create_frame("north", 1).resize((192, 128)).save(tmp_path / "glare/north/frame_1.png")
    assert "but the clean one is 96 x 64" in run_cli(*command, "--replace").user_error
