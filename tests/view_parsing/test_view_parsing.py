import json

import numpy as np
import pytest
import torch
from PIL import Image

from reid.data.masks import BACK, FRONT, LEFT, RIGHT, TOP, open_mask
from reid.ingest.synthetic.render import render_vehicle
from reid.ingest.synthetic.vehicles import build_vehicle
from reid.view_parsing.labels import IGNORE_INDEX, SIDE, load_file_examples, split_sides
from reid.view_parsing.training import compute_mask_scores
from tests.helpers import (
    PARSER,
    TINY,
    create_two_camera_rows,
    format_set_options,
    run_cli,
    run_sweep_in_process,
    save_image,
    snapshot_directory,
    write_csv,
    write_sweep,
)

SMALL_PARSER_OPTIONS = ("--width=4", "--size=32", "--epochs=30", "--lr=0.01")
# Polygons of a vehicle that heads toward the right edge of the image, with its right side visible.
SHAPES = {"top": [[0, 0], [30, 0], [30, 9], [0, 9]], "front": [[31, 0], [39, 0], [39, 19], [31, 19]]}
SHAPES["side"] = [[0, 10], [30, 10], [30, 19], [0, 19]]


def write_labelme(directory, rename=None):
    for index in range(10):
        name = f"{index // 2:04}_c{index}.jpg"
        save_image(directory / "images" / name, size=(40, 20))
        shapes = [
            {"label": (rename or {}).get(view, view.title()), "shape_type": "polygon", "points": points}
            for view, points in SHAPES.items()
        ]
        content = {"imagePath": f"images\\{name}", "imageWidth": 40, "imageHeight": 20, "shapes": shapes}
        (directory / name).with_suffix(".json").write_text(json.dumps(content), "utf-8-sig")
    return directory


def test_load_file_examples_reads_both_formats_and_holds_out_whole_identities(tmp_path):
    directory = write_labelme(tmp_path / "labels")
    polygons = [(np.array(points) / [40, 20]).tolist() for points in SHAPES.values()]
    entries = [
        {"image_name": f"images/{file.name}", "polys": polygons, "classes": [3, 1, 4]}
        for file in directory.glob("images/*")
    ]
    (tmp_path / "poly.json").write_text(json.dumps(entries))
    for source in (directory, tmp_path / "poly.json"):
        examples, holdout_examples = load_file_examples(source, directory, ["front", "back", "roof", "side"])
        assert (len(examples), len(holdout_examples), len({example.identity for example in holdout_examples})) == (
            8,
            2,
            1,
        )
        mask = np.asarray(open_mask(examples[0].load()[1]))
        assert (mask[4, 15], mask[10, 35], mask[15, 15]) == (TOP, FRONT, RIGHT)


def test_split_sides_matches_rendered_masks():
    rng, is_correct = np.random.default_rng(0), []
    for _ in range(60):
        targets = np.array(render_vehicle(build_vehicle(rng), rng)[1])
        sides = np.isin(targets, (LEFT, RIGHT))
        if sides.mean() > 0.05 and np.isin(targets, (FRONT, BACK)).mean() > 0.03:
            is_correct.append((split_sides(np.where(sides, np.uint8(SIDE), targets)) == targets)[sides].mean() > 0.5)
    assert len(is_correct) > 30
    assert np.mean(is_correct) > 0.9
    assert split_sides(np.array([[SIDE, TOP]], np.uint8)).tolist() == [[IGNORE_INDEX, TOP]]


def test_compute_mask_scores_returns_iou_and_view_accuracy():
    targets = torch.tensor([[[FRONT, FRONT, TOP, IGNORE_INDEX]], [[TOP, TOP, 0, 0]]])
    predictions = torch.tensor([[[FRONT, TOP, TOP, BACK]], [[TOP, TOP, LEFT, 0]]])
    assert compute_mask_scores(predictions, targets) == pytest.approx((100 * (1 / 2 + 0 + 3 / 4) / 3, 90, 2))


@pytest.mark.parametrize("loss", ["cross-entropy", "mse"])
def test_views_train_learns_a_parser_that_preview_loads(tmp_path, loss):
    write_labelme(tmp_path / "labels")
    scores = run_cli("views", "train", "labels", *SMALL_PARSER_OPTIONS, "--epochs=120", "--loss", loss, "--json").json
    assert scores["images"] == 2
    assert scores["mean_iou"] > 25
    assert "--overwrite" in run_cli("views", "train", "labels", *SMALL_PARSER_OPTIONS).user_error
    for options in (["labels"], ["labels/images", "--parser", "parser.safetensors"]):
        assert run_cli("views", "preview", *options, "--count=3").code == 0
        assert Image.open("views-preview.png").size == (810, 290)


def test_views_train_reports_invalid_labels(tmp_path):
    assert (
        "Did you mean 'front'" in run_cli("views", "train", write_labelme(tmp_path / "a", {"front": "frnt"})).user_error
    )
    (write_labelme(tmp_path / "b") / "images/0001_c2.jpg").unlink()
    assert "0001_c2.jpg" in run_cli("views", "train", "b").user_error
    (tmp_path / "b/other.json").write_text("{}")
    assert "other.json is not a Labelme file" in run_cli("views", "train", "b").user_error
    assert "has no view labels" in run_cli("views", "train", "cars").user_error


def test_parser_file_changes_trial_id_and_is_stored_in_the_model(tmp_path, workspace):
    labels_file = write_csv(tmp_path / "cars.csv", create_two_camera_rows(tmp_path))
    assert run_cli("data", "import", labels_file, "--name", "cars").code == 0

    def run_training(**overrides):
        return run_cli("train", "--dataset=cars", "--method=tvrvi", "--json", *format_set_options(TINY | overrides))

    assert "reid views train" in run_training().user_error
    assert "is not a view parser" in run_training(parser="cars.csv").user_error
    trials = []
    for seed in (0, 1):
        options = (*SMALL_PARSER_OPTIONS, "--seed", seed, "--overwrite")
        assert run_cli("views", "train", write_labelme(tmp_path / "labels"), *options).code == 0
        trials.append(run_training(parser="parser.safetensors").json["trial"])
    assert trials[0] != trials[1]

    (tmp_path / "parser.safetensors").unlink()
    (model,) = workspace.glob(f"trials/{trials[0]}/attempts/*/model.safetensors")
    options = ("--workspace", "elsewhere", "--json")
    (query,) = run_cli("search", model, "images/car7_north.jpg", "--gallery", "images", *options).json["queries"]
    assert query["matches"][0]["path"] == "images/car7_north.jpg"
    assert "one vector" in run_cli("export", model, *options).user_error
    assert len(run_cli("eval", trials[0], "--rerank", "--json").json["results"]) == 2


@pytest.mark.slow
def test_sweep_trains_one_parser_and_parses_each_weather_once(tmp_path, workspace):
    grid, settings = {"method": ["tvrvi"], "weather": ["clean", "fog"], "seed": [0, 1]}, TINY | PARSER
    run_sweep_in_process(
        write_sweep(tmp_path / "study.yaml", grid, settings), workspace, lambda task: task.trial.config.data.seed == 0
    )
    modification_times = {
        file: file.stat().st_mtime_ns for file in [*workspace.glob("parsers/*"), *workspace.glob("derived/views-*/*")]
    }
    run_sweep_in_process(tmp_path / "study.yaml", workspace)
    assert modification_times == {file: file.stat().st_mtime_ns for file in modification_times}
    clean, fog = (list(snapshot_directory(path).values()) for path in sorted(workspace.glob("derived/views-*")))
    assert (len(modification_times), set(clean) & set(fog)) == (5, set())
    assert run_cli("clean", "--json").json["unused"] == []
    assert any("t-sne" in name for name in run_cli("report", "study", "--json").json["files"])
