import shutil

import pytest

from reid.data.dataset import Dataset
from reid.evaluation.labels import has_relabeled_copies
from tests.helpers import TINY, create_two_camera_rows, format_set_options, run_cli, write_csv


@pytest.mark.parametrize("copy_count", [0, 2])
def test_evaluation_never_matches_copy_filed_under_another_camera(copy_count, tmp_path, workspace_root):
    csv_file = write_csv(tmp_path / "cars.csv", create_two_camera_rows(tmp_path, train=6, test=5))
    for vehicle in range(6, 6 + copy_count):
        shutil.copy(f"images/car{vehicle}_north.jpg", f"images/car{vehicle}_south.jpg")
    run_cli("data", "import", csv_file, "--name", "cars").check()
    options = format_set_options(TINY | {"epochs": 0})
    (metrics,) = run_cli("train", "--dataset=cars", "--method=baseline", "--json", *options).json["results"]
    assert (metrics["queries"], metrics["unmatched"]) == (5 - copy_count, copy_count)
    assert has_relabeled_copies(Dataset.open(workspace_root, "cars"), "test") == bool(copy_count)
