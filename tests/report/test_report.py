"""The `report` command on models that were really trained and evaluated."""

import csv
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import reid
from reid.data.images import decode_image
from reid.report.build import build_report
from reid.report.provenance import count_duplicates
from reid.report.summary import build_summary_tables
from reid.visualization.contact_sheets import CELL_PIXELS, GAP_PIXELS, HEADING_PIXELS
from tests.helpers import (
    TINY,
    create_two_camera_rows,
    get_mlflow_runs,
    run_cli,
    run_sweep_in_process,
    write_csv,
    write_sweep,
)
from tests.inference.test_onnx_model import NORMALIZATION, write_model
from tests.report.fabricated import read_query_tables
from tests.report.test_markup import compile_latex
from tests.tracking.test_runs import synchronize

GRID = {
    "dataset": ["cars"],
    "method": ["baseline", {"name": "_lime", "method": "baseline", "set": {"illumination": "lime"}}],
    "seed": [0, 1],
}
TEST_VEHICLE_COUNT = 24
FLARE_SOURCE = """
from reid.weather import WeatherTransform

class Flare(WeatherTransform):
    requires_depth = False

    def forward(self, images, context):
        return images + 0.15 * context.severity * (1 - images)
"""


def import_cars(directory, workspace, *options, **attributes):
    """Import a dataset whose column `name` has the value `attributes[name](row_index)`."""
    rows = create_two_camera_rows(directory, train=8, test=TEST_VEHICLE_COUNT)
    rows = [row | {name: get_value(index) for name, get_value in attributes.items()} for index, row in enumerate(rows)]
    file = write_csv(directory / "cars.csv", rows)
    run_cli("data", "import", file, "--name=cars", "--workspace", workspace, *options).check()


def read_csv(file):
    with file.open() as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def trained_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    import_cars(directory, directory / "workspace", altitude=lambda index: 10 + index)
    file = write_sweep(
        directory / "study.yaml", GRID, TINY | {"epochs": 1}, evaluate={"weather": ["clean", "rain:1", "rain:5"]}
    )
    run_sweep_in_process(file, directory / "workspace")
    return directory / "workspace"


@pytest.fixture
def report_directory(trained_workspace, workspace):
    shutil.copytree(trained_workspace, workspace)
    return workspace / "sweeps/study/report"


def test_report_agrees_with_results_and_compiles(report_directory, workspace):
    run_cli("report", "study", "--json").check()
    rows, results = read_csv(report_directory / "scores.csv"), reid.results("study").to_pylist()
    assert len({row["test_condition"] for row in rows}) == 5  # Each variant has its own rain images.
    for row in rows:
        seeds = [result for result in results if all(result[key] == row[key] for key in ("method", "test_weather"))]
        for metric in ("mAP", "rank1", "rank5", "rank10", "mINP", "tar_1pct"):
            assert float(row[metric]) == pytest.approx(np.mean([result[metric] for result in seeds]))
            assert 0 <= float(row[f"{metric}_low"]) <= float(row[f"{metric}_high"]) <= 100

    page = (report_directory / "report.html").read_text()
    assert {url[:5] for url in re.findall(r'(?:src|href)="([^#][^"]*)', page)} == {"data:"}
    assert re.findall("<h2[^>]*>([^<]*)", page) == ["Findings", "cars, test split", "What was run"]
    for title in ("Robustness", "by severity", "matching curves", "Paper table", "True-accept", "brightness", "size"):
        assert re.search(f"<h3>[^<]*{title}", page)
    assert "a ground plane" in page
    assert "image_size: 32 (recipe: 256)" in page
    links = re.findall(r"\]\((\S+)\)", (report_directory / "report.md").read_text())
    assert links
    assert all((report_directory / link).exists() for link in links)
    compile_latex(report_directory, "report.tex")

    # The clean strip shows the queries at the quartiles. Both variants are the same model there.
    queries, other_seed = read_query_tables(workspace, "baseline", "clean", "clean")
    precision = np.mean([queries["average_precision"], other_seed["average_precision"]], 0, np.float32)
    shards = [pq.read_table(file) for file in workspace.glob("datasets/cars.*/????????????.parquet")]
    images = {
        key: image
        for shard in shards
        for key, image in zip(shard["hash"].to_pylist(), shard["image"].to_pylist(), strict=True)
    }
    hashes = pq.read_table(*workspace.glob("datasets/cars.*/index.parquet"))["hash"].to_pylist()
    sheet = Image.open(*report_directory.glob("figures/*retrievals-in-clean-baseline.jpg"))
    missed_count = 0
    for position, index in enumerate(np.argsort(-precision, kind="stable")[[6, 12, 18]]):
        pitch = CELL_PIXELS + GAP_PIXELS
        shown = sheet.getpixel((GAP_PIXELS + 6 * pitch + CELL_PIXELS // 2, HEADING_PIXELS + position * pitch + 53))
        expected = (255, 255, 255)
        if queries["first_rank"][index] > 5:
            missed_count += 1
            expected = decode_image(images[hashes[queries["first_match"][index]]]).resize((25, 21)).getpixel((12, 10))
        assert shown == pytest.approx(expected, abs=20)
    assert missed_count


def test_report_by_column_uses_attributes_imported_after_training(report_directory, workspace, tmp_path, load_results):
    skies = ["fog", "=night", ""]
    import_cars(
        tmp_path, workspace, "--replace", altitude=lambda index: 10 + index, sky=lambda index: skies[index // 2 % 3]
    )
    output = run_cli("report", "study", "--by=altitude", "--by=sky").check().out
    assert "mAP by sky, tested in clean" in output
    tables = read_query_tables(workspace, "baseline", "clean", "clean")
    precision = 100 * np.mean([table["average_precision"] for table in tables], 0)
    vehicles = np.array([int(identity.removeprefix("car")) for identity in tables[0]["identity"]])

    def read_scores(column):
        rows = read_csv(report_directory / f"scores_by_{column}.csv")
        rows = [row for row in rows if (row["method"], row["test_weather"]) == ("baseline", "clean")]
        assert all(float(row["mAP_low"]) < float(row["mAP"]) < float(row["mAP_high"]) for row in rows)
        return {row[f"by_{column}"]: (pytest.approx(float(row["mAP"])), int(row["queries"])) for row in rows}

    names = ["fog", "'=night", "(no value)"]
    assert read_scores("sky") == {
        name: (precision[vehicles % 3 == index].mean(), 8) for index, name in enumerate(names)
    }
    names = ["26 to 36", "38 to 48", "50 to 60", "62 to 72"]
    assert read_scores("altitude") == {
        name: (precision[(vehicles - 8) // 6 == index].mean(), 6) for index, name in enumerate(names)
    }
    rows = run_cli("compare", "study", "baseline", "_lime", "--by=sky", "--json").json["comparisons"]
    assert [(row["value"], row["queries"]) for row in rows] == [("=night", 8), ("fog", 8), ("(no value)", 8)]
    assert rows[1]["a"]["score"] == pytest.approx(precision[vehicles % 3 == 0].mean())
    assert "Did you mean 'altitude'" in run_cli("report", "study", "--by=altitud").user_error


def test_report_shows_what_workspace_has_lost(report_directory, workspace):
    shutil.rmtree(workspace / "derived")
    run_cli("report", "study", "--by=camera").check()
    assert "no longer has these images" in (report_directory / "report.md").read_text()
    shutil.rmtree(workspace / "trials")
    run_cli("report", "study").check()
    assert "0 of 12 evaluations" in (report_directory / "report.md").read_text()
    assert not [*report_directory.glob("figures/*"), *report_directory.glob("scores_by_*")]


def test_report_counts_duplicates_of_training_images(report_directory, workspace, load_results):
    for file in workspace.glob("trials/*/attempts/*/evaluations/*.json"):
        file.write_text(file.read_text().replace('"overlap": 0', '"overlap": 12'))
    sweep = load_results()
    assert count_duplicates(sweep, sweep.groups[0]) == 12
    assert "12 test images are byte-identical to training images" in build_report(sweep).files["report.md"].decode()
    del sweep.groups[0].results[0].evaluation.protocol["overlap"]
    assert count_duplicates(sweep, sweep.groups[0]) == 0


@pytest.mark.slow
def test_report_shows_onnx_variant_and_user_weather(workspace, workspace_root, tmp_path, load_results):
    (tmp_path / "lens_flare.py").write_text(FLARE_SOURCE)
    write_model()
    methods = ["baseline", {"name": "given", "model": "model.onnx", "set": NORMALIZATION}]
    evaluate = {"weather": ["clean", "lens_flare.py:1", "lens_flare.py:5"]}
    grid = {"method": methods, "weather": ["fog"], "seed": [0, 1]}
    run_sweep_in_process(write_sweep(tmp_path / "study.yaml", grid, TINY | {"epochs": 1}, evaluate=evaluate), workspace)
    load_results().record.model_copy(update={"labels": {"given": "Given [1]"}}).save_to_workspace(workspace_root)
    sweep = load_results()
    (summary,) = build_summary_tables(workspace_root, sweep.record)
    assert summary.header == ["method", "trained in", "clean", "lens_flare:1", "lens_flare:5"]
    assert [row[:2] for row in summary.text_rows] == [["baseline", "fog"], ["Given [1]", "-"]]

    synchronize(workspace_root, sweep.record)
    (run,) = [run for run in get_mlflow_runs(workspace, "study")[1] if run.data.params["method"] == "given"]
    assert f"{run.data.metrics['synthetic/test/lens_flare5/mAP']:.1f}" == summary.rows[1][-1].text
    assert [item.dataset.name for item in run.inputs.dataset_inputs] == ["synthetic/test"]

    run_cli("report", "study", "--by=altitude").check()
    directory = workspace / "sweeps/study/report"
    sections = (directory / "report.md").read_text().split("### ")
    tables = [section for section in sections if "| method |" in section]
    assert len(tables) >= 10
    assert all(r"| Given \[1\] |" in table for table in tables)
    assert any("| onnx | trained elsewhere | image" in table for table in tables)
    assert any(section.startswith("mAP by severity") for section in sections)
    compile_latex(directory, "report.tex")
