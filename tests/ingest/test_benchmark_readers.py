"""Miniature trees in each benchmark's layout, with the irregularities of the real downloads."""

import pickle
import shutil
from itertools import product

import pytest

from reid.data.dataset import Dataset
from tests.helpers import run_cli, save_image, snapshot_directory


def write_lines(file, lines, newline="\n"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(newline.join(lines).encode())


def list_images(identities, image_count=3):
    """Return (image stem, identity) pairs."""
    return [(100 * identity + index, identity) for identity in identities for index in range(image_count)]


def import_benchmark(source, *options):
    return run_cli("data", "import", source, "--name", "bench", "--json", *options).json


def get_split_counts(summary):
    keys = ("identities", "images", "queries", "gallery")
    return {name: tuple(split[key] for key in keys) for name, split in summary["splits"].items()}


def read_labels(workspace_root, column):
    return set(Dataset.open(workspace_root, "bench").index[column].to_pylist())


def test_read_vru_samples_nested_single_shot_splits(tmp_path, workspace_root):
    root = tmp_path / "download/VRU"
    lists = {
        "train_list": [1, 2],
        "test_list_1200": [3, 4],
        "test_list_2400": [3, 4, 5],
        "test_list_8000": [3, 4, 5, 6],
    }
    for name, identities in lists.items():
        write_lines(
            root / f"train_test_split/{name}.txt", [f"{stem} {identity}" for stem, identity in list_images(identities)]
        )
    for stem, _ in list_images(range(1, 7)):
        save_image(root / f"Pic/{stem}.jpg")
    summary = import_benchmark(root.parent)
    assert summary["format"] == "vru"
    assert get_split_counts(summary) == {"small": (2, 6, 4, 2), "medium": (3, 9, 6, 3), "large": (4, 12, 8, 4)}
    assert len(Dataset.open(workspace_root, "bench").index) == 18

    result = run_cli("data", "show", "bench").check()
    assert "2 (7,085)" in result.out
    assert "8 (83,595)" in result.out
    assert "Counts differ from the published ones" in result.err


def create_paper_vru(root, weather=""):
    parts = {"train": list_images([1, 2])}
    for size, identities in {"small": [3, 4], "medium": [3, 4, 5], "big": [3, 4, 5, 6]}.items():
        parts[f"gallery_{size}"] = [pair for pair in list_images(identities) if pair[0] % 100 == 0]
        parts[f"query_{size}"] = [pair for pair in list_images(identities) if pair[0] % 100]
    for part, pairs in parts.items():
        lines = [f"{stem}\t {identity}" for stem, identity in pairs]
        write_lines(root / f"train_test_split/{part}.txt", [*lines, "", "lonely", "999 -1"], "\r\n")
        for stem, _ in pairs:
            # Each file of a weather copy has its own random weather, also where the clean files are the same.
            save_image(root / f"images_{part}/{stem}.jpg", (stem, weather and (weather, part)))
    return root


def test_read_vru_keeps_weather_paper_lists_and_deduplicates_images(tmp_path, workspace_root):
    assert get_split_counts(import_benchmark(create_paper_vru(tmp_path / "VRU")))["large"] == (4, 12, 8, 4)
    dataset = Dataset.open(workspace_root, "bench")
    gallery = dataset.index["name"].take(dataset.get_protocol("small").draws[0].gallery).to_pylist()
    assert gallery == ["images_gallery_small/300.jpg", "images_gallery_small/400.jpg"]
    assert len(set(dataset.open_images().get_addresses(list(range(len(dataset.index)))))) == 18


def test_import_weather_copy_stores_exact_bytes(tmp_path, workspace_root, workspace):
    import_benchmark(create_paper_vru(tmp_path / "VRU"))
    fog = create_paper_vru(tmp_path / "VRU-Fog", "fog")
    assert import_benchmark(fog, "--weather", "fog")["weather_copies"] == ["fog"]
    dataset = Dataset.open(workspace_root, "bench")
    for row, name in enumerate(dataset.index["name"].to_pylist()):
        assert dataset.open_weather_copy("fog")[row] == (fog / name).read_bytes()

    before = snapshot_directory(workspace)
    rain = create_paper_vru(tmp_path / "VRU-Rain", "rain")
    copy = ("data", "import", "--name", "bench", "--weather")
    assert "--replace" in run_cli(*copy, "fog", rain).user_error
    assert "holds the clean images" in run_cli(*copy, "rain", tmp_path / "VRU").user_error
    (rain / "images_train/100.jpg").unlink()
    assert "images_train/100.jpg: missing" in run_cli(*copy, "rain", rain).user_error
    assert "could be read as" in run_cli("data", "import", tmp_path, "--name", "all").user_error
    assert snapshot_directory(workspace) == before


@pytest.mark.parametrize("official", [False, True])
def test_read_uav_veid_accepts_both_layouts(tmp_path, official):
    root = tmp_path / "UAV-VeID"
    parts = {("train_id", "image_train"): list_images([1, 2])}
    for split, identities in {"val": [3, 4], "test": [5, 6, 7]}.items():
        for role, pairs in {"gallery": list_images(identities)[::3], "query": list_images(identities)[1::3]}.items():
            parts[f"{split}_{role[0] if official else role}", f"images_{role}_{split}"] = pairs
    lists = root if official else root / "UAV-labels"
    for (name, directory), pairs in parts.items():
        write_lines(lists / f"{name}_label.txt", [f"gone/{stem:06}.jpg {identity}" for stem, identity in pairs])
        for stem, _ in pairs:
            save_image(root / ("all" if official else directory) / f"{stem:06}.jpg")
    write_lines(lists / "train_view_label(front rear left right).txt", ["000100.jpg 0 1 0 0"])
    summary = import_benchmark(root)
    assert summary["format"] == "uav-veid"
    assert get_split_counts(summary) == {"test": (3, 6, 3, 3), "val": (2, 4, 2, 2)}
    assert [split["validation"] for split in summary["splits"].values()] == [False, True]


def test_read_veri_keeps_queries_in_gallery_with_camera_rule(tmp_path, workspace_root):
    root = tmp_path / "2024_c3/VeRi_with_plate"
    for directory, identities in {"image_train": [1, 769], "image_test": [2, 701]}.items():
        for identity in identities:
            for camera in (1, 12, 12):
                for frame in (0, 1):
                    save_image(root / directory / f"{identity:04}_c{camera:03}_0001234{frame}_0.jpg")
    (root / "image_query").mkdir()
    for name in ("0002_c001_00012340_0.jpg", "0701_c012_00012341_0.jpg"):
        shutil.copy(root / "image_test" / name, root / "image_query")
    (root / "train_label.xml").write_bytes('<?xml version="1.0" encoding="gb2312"?><TrainingImages/>'.encode("gb2312"))
    summary = import_benchmark(root)
    assert (summary["format"], get_split_counts(summary)) == ("veri-776", {"test": (2, 8, 2, 8)})
    assert summary["splits"]["test"]["rule"] == "camera"
    assert read_labels(workspace_root, "camera") == {"1", "12"}


class FileCreatingPayload:
    def __reduce__(self):
        return open, ("executed", "w")


def test_read_vrai_has_no_test_split_and_loads_no_pickle(tmp_path):
    root = tmp_path / "VRAI"
    for identity in range(10):
        for camera in (1, 2):
            save_image(root / f"images_train/{identity:08}_{camera:04}_00000007.jpg")
    save_image(root / "images_dev/7QK20ZD4_C2.jpg")
    (root / "train_annotation.pkl").write_bytes(pickle.dumps(FileCreatingPayload()))
    summary = import_benchmark(root)
    assert (summary["format"], summary["splits"]) == ("vrai", {})
    assert "withheld" in summary["notes"][0]
    assert (
        "--holdout"
        in run_cli("train", "--dataset", "bench", "--method", "baseline", "--set", "batch_identities=2").user_error
    )

    summary = import_benchmark(root, "--holdout", "0.3", "--replace")
    assert get_split_counts(summary) == {"holdout": (3, 6, 6, 6)}
    assert "cannot be compared with published" in summary["notes"][-1]
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("release", ["older", "newer", "newer under the older names"])
def test_read_veri_wild_accepts_both_releases(tmp_path, workspace_root, release):
    root = tmp_path / "VERI-Wild"
    images = root / ("images" if release == "older" else "images/images")
    lists = {("train_list", "train_list_start0"): list_images([1, 2])}
    for size, identities in {3000: [3, 4], 5000: [4, 5], 10000: [3, 4, 5]}.items():
        lists[f"test_{size}_query", f"test_{size}_id_query"] = list_images(identities)[::3]
        lists[f"test_{size}", f"test_{size}_id"] = [pair for pair in list_images(identities) if pair[0] % 100]
    for (older, newer), pairs in lists.items():
        lines = [f"{identity:05}/{stem:06}" for stem, identity in pairs]
        if release != "older":  # each list numbers its vehicles from 0
            lines = [f"{line}.jpg {n - pairs[0][1]} {stem % 100}" for line, (stem, n) in zip(lines, pairs, strict=True)]
        write_lines(root / f"train_test_split/{newer if release == 'newer' else older}.txt", lines)
    info = ["id/image;Camera ID;Time;Model;Type;Color"]
    for stem, identity in list_images(range(1, 6)):
        save_image(images / f"{identity:05}/{stem:06}.jpg")
        info.append(f"{identity:05}/{stem:06};{stem % 100};2018-03-09 14:02:11;大众;SUV;white")
    if release == "older":
        (root / "train_test_split/vehicle_info.txt").write_bytes("\r\n".join(info).encode("gbk"))
    summary = import_benchmark(root)
    assert summary["format"] == "veri-wild"
    assert get_split_counts(summary) == {"small": (2, 6, 2, 4), "medium": (2, 6, 2, 4), "large": (3, 9, 3, 6)}
    assert read_labels(workspace_root, "identity") == {f"{identity:05}" for identity in range(1, 6)}
    assert read_labels(workspace_root, "camera") == {"0", "1", "2"}


def test_read_vehicle_id_stores_ten_draws(tmp_path, workspace_root):
    root = tmp_path / "VehicleID_V1.0"
    lists = {"train_list": [1, 2], "test_list_800": [3, 4, 5], "test_list_1600": [5, 6], "test_list_13164": [3, 6]}
    for name, identities in lists.items():
        write_lines(root / f"train_test_split/{name}.txt", [f"{stem:07} {n}" for stem, n in list_images(identities, 4)])
    for stem, _ in list_images(range(1, 7), 4):
        save_image(root / f"image/{stem:07}.jpg")
    summary = import_benchmark(root)
    assert get_split_counts(summary) == {"small": (3, 12, 9, 3), "medium": (2, 8, 6, 2), "13164": (2, 8, 6, 2)}
    assert summary["notes"] == ["Found no lists for the splits: large."]

    dataset = Dataset.open(workspace_root, "bench")
    draws = dataset.get_protocol("small").draws
    assert len(draws) == 10
    assert len({tuple(draw.gallery) for draw in draws}) > 5
    for query, gallery in draws:
        assert sorted(dataset.index["identity"].take(gallery).to_pylist()) == ["3", "4", "5"]
        assert len({*query, *gallery}) == 12
    assert run_cli("data", "import", root, "--name", "again", "--json").json["fingerprint"] == summary["fingerprint"]


def create_market_tree(root, **directories):
    for directory, names in directories.items():
        for name in names:
            save_image(root / directory / name, (directory, name))
        (root / directory / "Thumbs.db").write_text("")
    return root


def test_read_market_drops_junk_and_keeps_distractors(tmp_path, workspace_root):
    create_market_tree(
        tmp_path / "0009_c3/Market-1501-v15.09.15",
        bounding_box_train=["0000_c1s1_000001_01.jpg", "0002_c12s1_000001_01.jpg.jpg"],
        query=["0003_c1s1_000001_01.jpg"],
        bounding_box_test=["0003_c12s1_000001_01.jpg", "-1_c1s1_000001_01.jpg", "0000_c2s1_000001_01.jpg"],
    )
    summary = import_benchmark(tmp_path / "0009_c3")
    assert (summary["format"], get_split_counts(summary)) == ("market", {"test": (2, 3, 1, 2)})
    assert read_labels(workspace_root, "camera") == {"1", "2", "12"}
    assert read_labels(workspace_root, "identity") == {"0000", "0002", "0003", "distractor"}


def test_read_market_treats_queried_zero_as_vehicle(tmp_path):
    names = {"bounding_box_train": ["1_c1_0.jpg"], "query": ["0_c1_0.jpg"], "bounding_box_test": ["0_c2_0.jpg"]}
    summary = import_benchmark(create_market_tree(tmp_path / "mine", **names))
    assert (summary["splits"]["test"]["unmatched"], summary["published"]) == (0, {})
    save_image(tmp_path / "mine/query/holiday.jpg")
    assert "query/holiday.jpg" in run_cli("data", "import", tmp_path / "mine", "--name", "again").user_error


def test_read_source_rejects_incomplete_benchmark(tmp_path):
    save_image(tmp_path / "VRU/Pic/1.jpg")
    assert "train_list.txt is missing" in run_cli("data", "import", tmp_path / "VRU", "--name", "vru").user_error


def test_read_vric_uses_lists_and_not_directories(tmp_path):
    root = tmp_path / "VRIC"
    lists = {"train": ([1, 2, 3], [1, 2]), "probe": ([4, 5], [1]), "gallery": ([4, 5], [2])}
    for split, (identities, cameras) in lists.items():
        entries = [
            (f"MVI_2001{camera}_{identity:03}_img00010.jpg", identity, camera)
            for identity in identities
            for camera in cameras
        ]
        write_lines(root / f"vric_{split}.txt", [" ".join(map(str, entry)) for entry in entries], "\r\n")
        for name, *_ in entries:
            save_image(root / f"{split}_images" / name)
    summary = import_benchmark(root)
    assert (summary["format"], summary["train"]["identities"]) == ("vric", 3)
    assert (get_split_counts(summary), summary["splits"]["test"]["rule"]) == ({"test": (2, 4, 2, 2)}, "camera")
    message = run_cli("data", "import", root, "--name", "other", "--format", "folders").user_error
    assert "directories named after splits" in message


def test_read_cityflow_takes_labels_from_xml_and_has_no_test_split(tmp_path, workspace_root):
    root = tmp_path / "AIC21_Track2_ReID"
    items = [
        f'<Item imageName="{index:06}.jpg" vehicleID="{index // 2:04}" cameraID="c0{index % 2}0" />'
        for index in range(8)
    ]
    header = '<?xml version="1.0" encoding="gb2312" ?>'
    write_lines(
        root / "train_label.xml", [header, "<TrainingImages><Items>", *items, "</Items></TrainingImages>"], "\r\n"
    )
    for directory, count in {"image_train": 8, "image_query": 1, "image_test": 2}.items():
        for index in range(count):
            save_image(root / directory / f"{index:06}.jpg", (directory, index))
    summary = import_benchmark(root)
    assert (summary["format"], summary["train"], summary["splits"]) == ("cityflow", {"identities": 4, "images": 8}, {})
    assert "withheld" in summary["notes"][0]
    assert read_labels(workspace_root, "camera") == {"0", "10"}


@pytest.mark.parametrize("layout", ["{split}/{identity}/{name}", "{split}_images/{name}"])
def test_read_directories_takes_cameras_from_file_names(tmp_path, layout):
    splits = {
        "train": ("image_train", [1, 2], [0]),
        "query": ("image_query", [3, 4], [0]),
        "gallery": ("image_test", [3, 4], [1, 2]),
    }
    for split, (directory, identities, frames) in splits.items():
        for identity, camera, frame in product(identities, (2, 11), frames):
            name = f"{identity:04}_c{camera:03}_{frame:08}_0.jpg"
            save_image(tmp_path / "flat" / directory / name)
            save_image(tmp_path / "split" / layout.format(split=split, identity=f"{identity:04}", name=name))
    summary = run_cli("data", "import", tmp_path / "split", "--name", "split", "--json").json
    assert summary["splits"]["test"]["rule"] == "camera"
    assert summary["fingerprint"] == import_benchmark(tmp_path / "flat")["fingerprint"]


def test_read_directories_rejects_cameras_in_only_some_names(tmp_path):
    for identity, name in product(range(4), ("{}_c1_0.jpg", "photo{}.jpg")):
        save_image(tmp_path / f"crops/{identity}" / name.format(identity))
    command = ("data", "import", tmp_path / "crops", "--name", "own", "--json")
    assert "but these do not: 0/photo0.jpg" in run_cli(*command).user_error
    assert run_cli(*command, "--column", "camera=").json["splits"]["test"]["rule"] == "image"
