from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import reid
from reid.evaluation.metrics import RetrievalMetrics
from reid.sweep.config import Sweep
from reid.trial.content_files import copy_verified, get_content_name
from tests.helpers import TINY, create_image, format_set_options, run_cli, run_sweep_in_process, write_sweep

HEIGHT, WIDTH = 32, 40
WEIGHT = np.random.default_rng(0).normal(size=(6, 3, HEIGHT, WIDTH)).astype(np.float32)
NORMALIZATION = {"mean": [0.2, 0.4, 0.6], "std": [0.5, 0.25, 0.125]}


def write_model(shape=("batch", 3, HEIGHT, WIDTH), is_nhwc=False, outputs=("features",), weight=WEIGHT, **options):
    """Write model.onnx, which is one convolution that covers the whole image."""
    nodes = [
        helper.make_node("Transpose", ["input"], ["maps"], perm=[0, 3, 1, 2] if is_nhwc else [0, 1, 2, 3]),
        helper.make_node("Conv", ["maps", "weight"], ["features"]),
    ]
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(weight, "weight")],
    )
    Path("model.data").unlink(missing_ok=True)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx", **options
    )


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, {}),
        ({"shape": (1, 3, HEIGHT, WIDTH)}, {}),
        ({"shape": (4, HEIGHT, WIDTH, 3), "is_nhwc": True}, {}),
        ({"shape": ("n", 3, "h", "w")}, {"image_size": [HEIGHT, WIDTH]}),
        ({"outputs": ("maps", "features")}, {"output": "features"}),
        ({"save_as_external_data": True, "location": "model.data"}, {}),
        ({}, {"mean": [51, 102, 153], "std": [127.5, 63.75, 31.875], "pixel_range": 255}),
        ({"weight": WEIGHT[:, ::-1]}, {"mean": [0.6, 0.4, 0.2], "std": [0.125, 0.25, 0.5], "channels": "bgr"}),
    ],
)
def test_onnx_model_embeds_like_numpy(model, settings):
    write_model(**model)
    images = [create_image(index, (WIDTH, HEIGHT)) for index in range(7)]
    normalized = (np.stack(images) / 255 - NORMALIZATION["mean"]) / NORMALIZATION["std"]
    expected = np.einsum("bhwc,ochw->bo", normalized, WEIGHT)
    actual = reid.load_model("model.onnx", settings=NORMALIZATION | settings).embed(images)
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({}, {}, "does not say how they were normalized"),
        ({}, {"mean": [0.5] * 3}, "Set `mean` and `std`"),
        ({}, {"mean": [124, 116, 104], "std": [58] * 3}, "pixel_range: 255"),
        ({}, NORMALIZATION | {"image_size": 64}, r"takes \[32, 40\]"),
        ({}, NORMALIZATION | {"layout": "nhwc"}, "Set layout to nchw"),
        ({}, NORMALIZATION | {"epochs": 3}, "epochs"),
        ({"shape": ("n", 3, "h", "w")}, NORMALIZATION, "Set image_size"),
        ({"shape": ("n", "c", "h", "w")}, NORMALIZATION, "Set layout to nchw or nhwc"),
        ({"shape": ("n", 3, "h", "w")}, NORMALIZATION | {"image_size": 64}, "one vector per image"),
        ({"shape": ("n", 3, "h", "w")}, NORMALIZATION | {"image_size": 32}, "failed on an input of shape"),
        ({"outputs": ("maps", "features")}, NORMALIZATION, "Set `output`"),
    ],
)
def test_onnx_model_rejects_missing_or_contradictory_settings(model, settings, message):
    write_model(**model)
    with pytest.raises(reid.UserError, match=message):
        reid.load_model("model.onnx", settings=settings).embed([Image.new("RGB", (8, 8))])


def test_eval_names_incomplete_onnx_file():
    write_model(save_as_external_data=True, location="model.data")
    Path("model.data").unlink()
    assert "model.data" in run_cli("eval", "model.onnx", "--dataset=synthetic").user_error
    Path("model.onnx").write_text("<html>Not found</html>")
    assert "not a complete ONNX model" in run_cli("eval", "model.onnx", "--dataset=synthetic").user_error
    assert "does not exist" in run_cli("eval", "absent.onnx", "--dataset=synthetic").user_error


def select_metrics(row):
    return {name: row[name] for name in RetrievalMetrics.model_fields}


def test_eval_of_export_matches_its_trial(trained):
    options = ("--dataset=cars", "--weather=clean", "--weather=fog", "--set=depth=ground", "--json")
    actual = run_cli("eval", "exported.onnx", *options).json["results"]
    expected = [row for row in trained["results"] if row["split"] == "test"]
    assert len(actual) == 2
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert select_metrics(actual_row) == pytest.approx(select_metrics(expected_row), abs=1e-4)
    assert "already" in run_cli("export", "exported.onnx").user_error


def test_model_variant_is_scored_once_and_compared(trained, tmp_path, workspace):
    grid = {
        "dataset": ["cars"],
        "method": ["baseline", {"name": "external", "model": "exported.onnx"}],
        "seed": [0, 1],
    }
    file = write_sweep(tmp_path / "study.yaml", grid, TINY | {"validation": 8}, evaluate={"weather": ["clean", "fog"]})
    run_sweep_in_process(file, workspace)
    rows = [row for row in reid.results("study").to_pylist() if row["method"] == "external"]
    assert len(rows) == 4
    for actual, expected in zip(rows, trained["results"], strict=True):
        assert select_metrics(actual) == pytest.approx(select_metrics(expected), abs=1e-4)
    assert "seed noise is unknown" in run_cli("compare", "study", "external", "baseline").out
    run_cli("report", "study").check()
    assert "external" in (workspace / "sweeps/study/report/report.html").read_text()
    assert "of 2 seeds" not in (workspace / "sweeps/study/report/tables/cars-test-split-paper-table.tex").read_text()

    Path("exported.onnx").unlink()  # The trial keeps its own copy.
    clean_scores = sorted(row["mAP"] for row in rows if row["test_weather"] == "clean")
    for scratch_option in ([], ["--scratch"]):
        rerun = run_cli("train", "--trial", rows[0]["trial"], "--json", *scratch_option).json["results"]
        assert sorted(row["mAP"] for row in rerun) == pytest.approx(clean_scores)
    assert "no training step" in run_cli("train", "--trial", rows[0]["trial"], "--overfit-batch").user_error
    assert run_cli("eval", rows[0]["trial"], "--weather=night", "--json").json["results"][0]["queries"] == 12


def test_model_variant_is_identified_by_weights_and_normalization(tmp_path):
    def resolve_settings(weight=WEIGHT, **settings):
        write_model(weight=weight, save_as_external_data=True, location="model.data")
        variant = {"name": "external", "model": "model.onnx", "set": NORMALIZATION | settings}
        file = write_sweep(tmp_path / "study.yaml", {"method": [variant], "lr": [0.1, 0.2], "seed": [3, 4]})
        (point,) = Sweep.read(str(file), {}).expand_grid()
        return point.config.settings

    expected = resolve_settings()
    assert resolve_settings() == expected
    assert resolve_settings(weight=2 * WEIGHT) != expected
    assert resolve_settings(mean=[0, 0, 0]) != expected


def test_stored_copy_of_a_model_includes_its_external_data(workspace_root):
    write_model(save_as_external_data=True, location="model.data")
    copy_verified(Path("model.onnx"), get_content_name(Path("model.onnx")), workspace_root / "copy")
    Path("model.data").unlink()
    (weight,) = onnx.load((workspace_root / "copy").path, format="protobuf").graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(weight), WEIGHT)


def test_search_rejects_embeddings_of_other_normalization(trained):
    write_model()
    run_cli("embed", "model.onnx", "images", *format_set_options(NORMALIZATION)).check()
    arguments = ("search", "model.onnx", "images/car0_north.jpg", "--gallery=embeddings.parquet")
    run_cli(*arguments, *format_set_options(NORMALIZATION)).check()
    assert "another model" in run_cli(*arguments, *format_set_options(NORMALIZATION | {"mean": [0] * 3})).user_error
