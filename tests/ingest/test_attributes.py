import numpy as np
import pytest

from reid.data.dataset import Dataset
from reid.errors import UserError
from reid.ingest.attributes import build_attribute_table
from reid.ingest.stored_attributes import load_attributes
from tests.helpers import create_two_camera_rows, run_cli, write_csv


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12", "1.5e1", "", "NA"], [12.0, 15.0, None, None]),
        (["12,5", "1,250"], [12.5, 1.25]),
        (["1,250", "980"], ["1,250", "980"]),
        (["007", "12"], ["007", "12"]),
        (["none", "heavy", ""], ["none", "heavy", None]),
        (["#DIV/0!", "1"], [None, 1.0]),
        (["tre\u0300s\u00a0clair", "très clair"], ["très clair"] * 2),
        (["inf", "1"], ["inf", "1"]),
    ],
)
def test_build_attribute_table_infers_types(cells, expected):
    assert build_attribute_table(["column"], [(cell,) for cell in cells])["column"].to_pylist() == expected


@pytest.fixture
def rows(tmp_path):
    rows = create_two_camera_rows(tmp_path)
    return [row | {"Altitude": 10 * index, "sky": ("fog", "clear", "")[index % 3]} for index, row in enumerate(rows)]


def import_rows(tmp_path, rows, *options):
    return run_cli("data", "import", write_csv(tmp_path / "labels.csv", rows), "--name", "cars", "--json", *options)


def test_import_aligns_attributes_with_index(tmp_path, rows, workspace_root):
    import_rows(tmp_path, rows[::-1]).check()
    dataset = Dataset.open(workspace_root, "cars")
    positions = [[row["path"] for row in rows].index(name) for name in dataset.index["name"].to_pylist()]
    assert np.array_equal(dataset.encode_attribute("altitude"), 10 * np.array(positions))
    assert dataset.list_attribute_values("sky") == ["clear", "fog"]
    assert dataset.encode_attribute("sky").tolist() == [(1, 0, -1)[position % 3] for position in positions]
    with pytest.raises(UserError, match="Did you mean 'altitude'"):
        dataset.encode_attribute("altitud")

    summaries = run_cli("data", "show", "cars", "--json").json["attributes"]
    assert (summaries["altitude"]["median"], summaries["sky"]["missing"]) == (85, 6)
    assert "sky: clear (6), fog (6), 6 missing" in run_cli("data", "show", "cars").check().out


def test_import_updates_attributes_without_changing_fingerprint(tmp_path, rows, workspace_root):
    fingerprint = import_rows(tmp_path, create_two_camera_rows(tmp_path)).json["fingerprint"]
    index_path = f"datasets/{Dataset.open(workspace_root, 'cars').record.folder}/index.parquet"
    assert import_rows(tmp_path, rows).json["fingerprint"] == fingerprint
    assert load_attributes(workspace_root, index_path).column_names == ["camera", "altitude", "sky"]
    before = {
        name: Dataset.open(workspace_root, "cars").compute_attribute_fingerprint([name]) for name in ("altitude", "sky")
    }

    rows[0]["Altitude"] = 999
    assert "other values for the attributes altitude" in import_rows(tmp_path, rows).user_error
    assert import_rows(tmp_path, rows, "--replace").json["fingerprint"] == fingerprint
    assert 999 in load_attributes(workspace_root, index_path)["altitude"].to_pylist()
    dataset = Dataset.open(workspace_root, "cars")
    assert dataset.compute_attribute_fingerprint(["altitude"]) != before["altitude"]
    assert dataset.compute_attribute_fingerprint(["sky"]) == before["sky"]
