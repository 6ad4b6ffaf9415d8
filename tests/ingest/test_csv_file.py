import pytest

from reid.data.dataset import Dataset
from reid.data.manifest import MAX_LABEL_BYTES
from reid.errors import UserError
from reid.ingest.readers.csv_file import read_csv
from reid.ingest.readers.options import ReaderOptions
from tests.helpers import create_two_camera_rows, run_cli, save_image, write_csv

CLEAN = """path,identity,camera,split
a/1.jpg,007,c1,train
a/2.jpg,7,c2,train
b/3.jpg,Škoda,c1,query
b/4.jpg,Škoda,c2,gallery
"""


def read_table(tmp_path, text, file_encoding="utf-8", **options):
    """Return the manifest of `text` without its notes, which quote the headers. Raises its problems."""
    (tmp_path / "labels.csv").write_bytes(text.encode(file_encoding))
    manifest = read_csv(tmp_path / "labels.csv", ReaderOptions(**options))
    if manifest.problems:
        raise UserError("\n".join(manifest.problems))
    manifest.notes.clear()
    return manifest


def test_read_csv_keeps_labels_as_text(tmp_path):
    manifest = read_table(tmp_path, CLEAN)
    assert [(entry.name, entry.identity, entry.camera) for entry in manifest.train] == [
        ("a/1.jpg", "007", "c1"),
        ("a/2.jpg", "7", "c2"),
    ]
    assert [entry.name for entry in manifest.splits["test"].query] == ["b/3.jpg"]


VARIANTS = {
    "byte order mark": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , "),
    "no-break spaces": CLEAN.replace(",", "\u00a0,"),
    "letter case": CLEAN.replace("path,identity", "PATH,Identity").replace("train", "Train").replace("query", "QUERY"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "dot": CLEAN.replace("\na/", "\n./a/"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Car park, May\n\n" + CLEAN,
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "decomposed accent": CLEAN.replace("Š", "S\u030c", 1),
    "other spellings": CLEAN.replace("path,identity,camera,split", "File Name,vehicle_id,CameraID,subset"),
    "no final newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_read_csv_gives_same_manifest_for_saved_variants(tmp_path, variant):
    assert read_table(tmp_path, VARIANTS[variant]) == read_table(tmp_path, CLEAN)


def test_read_csv_makes_absolute_paths_relative(tmp_path):
    assert read_table(tmp_path, CLEAN.replace("\na/", f"\n{tmp_path}/a/")) == read_table(tmp_path, CLEAN)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_csv_requires_option_for_other_encodings(tmp_path, encoding):
    with pytest.raises(UserError, match="--encoding"):
        read_table(tmp_path, CLEAN, encoding)
    assert read_table(tmp_path, CLEAN, encoding, encoding=encoding) == read_table(tmp_path, CLEAN)


BOXES = "path;identity;x;y;width;height\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("photo,plate\na,b\n", "--column path=HEADER --column identity=HEADER"),
        ("path,identity\n", "no rows"),
        (CLEAN.replace("query", "qeury"), "line 4: Unknown split 'qeury'. Did you mean 'query'"),
        (CLEAN.replace("007", ""), "line 2: identity is empty"),
        (CLEAN.replace("c2,train", ",train"), "line 3: camera is empty"),
        (CLEAN.replace("c1,query", "c1,"), "line 4: split is empty"),
        (CLEAN.replace("007", "nan"), "line 2: identity is 'nan', which marks a missing value"),
        (CLEAN.replace("007", "0,07"), "line 2: 5 cells under 4 columns"),
        (CLEAN.replace("007", "1.23457E+11"), "spreadsheet has turned the identity"),
        (CLEAN.replace("007", '"007').replace("7,c2", '7",c2'), "quote left open"),
        (CLEAN.replace("camera", "drone"), "'drone' gives camera"),
        (CLEAN.replace("camera", "sequnce"), "'sequnce' gives sequence"),
        (CLEAN.replace("split", "Fold"), "'Fold' gives split"),
        (CLEAN.replace("split", "identity"), "More than one column could give identity"),
        (CLEAN.replace("c2,gallery", "C1,gallery"), "cameras 'C1' and 'c1'"),
        (CLEAN.replace("c2,gallery", "c01,gallery"), "cameras 'c01' and 'c1'"),
        (CLEAN.replace("gallery", "test"), "mix 'test' with 'query'"),
        (CLEAN + CLEAN, "line 6: the header is repeated"),
        ("path,identity,x,y\na,b,1,2\n", "A box needs"),
        ("path,identity,cx,cy,w,h\na,b,1,2,3,4\n", "from the top left corner"),
        (BOXES + "a;b;1;2;;4\n", "four numbers"),
        (BOXES + "a;b;0.1;0.2;0.3;0.4\n", "fractions"),
        (BOXES + "a;b;1,200;2;3;4\n", "thousands or decimals"),
        ("path,id,label\na,1,car\nb,2,bus\n", "'label' may be a class"),
        ("path,label,split,is_query,is_gallery\na,1,validation,False,False\n", "neither is_query nor is_gallery"),
        ("path,label,split,is_query,is_gallery\na,1,train,True,False\n", "split is 'train', but is_query is true"),
    ],
)
def test_read_csv_names_cause_of_invalid_input(tmp_path, text, cause):
    with pytest.raises(UserError) as error:
        read_table(tmp_path, text)
    assert cause in str(error.value)


def test_read_csv_converts_both_box_formats_to_same_pixels(tmp_path):
    by_size = read_table(tmp_path, BOXES + "a;b;10,5;20;30;40\n").train[0].box
    assert (
        by_size
        == read_table(tmp_path, "path,identity,x1,y1,x2,y2\na,b,10.5,20,40.5,60\n").train[0].box
        == (10, 20, 41, 60)
    )


def test_read_csv_rejects_oversized_file_before_reading(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_LABEL_BYTES + 2**20)
    with pytest.raises(UserError, match="257 MiB, past the limit of 256"):
        read_csv(tmp_path / "huge.csv", ReaderOptions())


@pytest.mark.parametrize(
    "table",
    [
        "path,identity,xmin,ymin,w,h\na,b,10,20,30,40",
        "path,identity,x_1,x_2,y_1,y_2\na,b,10,40,20,60",
        "path,identity,width,height,xmin,ymin,xmax,ymax\na,b,640,480,10,20,40,60",
        "path,identity,width,height,bb_left,bb_top,bb_width,bb_height\na,b,640,480,10,20,30,40",
    ],
)
def test_read_csv_accepts_common_box_headers(tmp_path, table):
    assert read_table(tmp_path, table).train[0].box == (10, 20, 40, 60)


def test_read_csv_applies_column_overrides(tmp_path):
    table = "photo,plate,identity,drone,camera\na.jpg,AB 12,x,d1,c1\n"
    manifest = read_table(tmp_path, table, column={"path": "Photo", "identity": "plate", "camera": ""})
    (entry,) = manifest.train
    assert (entry.name, entry.identity, entry.camera) == ("a.jpg", "AB 12", "")
    assert dict(zip(manifest.attribute_names, entry.attributes, strict=True)) == {
        "identity": "x",
        "drone": "d1",
        "camera": "c1",
    }


def import_table(tmp_path, rows, *options, name="cars"):
    return run_cli("data", "import", write_csv(tmp_path / "labels.csv", rows), "--name", name, "--json", *options)


def test_import_treats_sequence_as_track(tmp_path):
    rows = [
        {
            "identity": vehicle,
            "path": save_image(tmp_path / f"{vehicle}{clip}{index}.jpg").name,
            "track": f"{vehicle}-{clip}",
        }
        for vehicle in range(6)
        for clip in range(2)
        for index in range(2)
    ]
    expected = import_table(tmp_path, rows).json
    renamed = [{"label": row["identity"], "path": row["path"], "sequence": row["track"]} for row in rows]
    summary = import_table(tmp_path, renamed, name="renamed").json
    assert (summary["splits"]["test"]["rule"], summary["fingerprint"]) == ("track", expected["fingerprint"])
    assert "Columns: path = path, identity = label, sequence = sequence." in summary["notes"]


def test_import_reads_open_metric_learning_roles_and_boxes(tmp_path, workspace_root):
    rows = []
    for label in range(4):
        for index in range(3):
            roles = ("train", "", "") if label < 2 else ("validation", index == 0, index > 0)
            path = save_image(tmp_path / f"{label}_{index}.png", size=(60, 50)).name
            columns = ("label", "path", "split", "is_query", "is_gallery", "x_1", "x_2", "y_1", "y_2")
            rows.append(dict(zip(columns, (label, path, *roles, 5, 35, 10, 30), strict=True)))
    split = import_table(tmp_path, rows).json["splits"]["test"]
    assert (split["queries"], split["gallery"], split["validation"]) == (2, 4, False)
    dataset = Dataset.open(workspace_root, "cars")
    assert dataset.index["name"].take(dataset.get_protocol("test").draws[0].query).to_pylist() == ["2_0.png", "3_0.png"]
    assert {(row["width"], row["height"]) for row in dataset.index.to_pylist()} == {(30, 20)}


def test_import_lists_and_skips_boxes_with_no_area(tmp_path):
    rows = [row | {"x": 1, "y": 1, "w": 9, "h": 9} for row in create_two_camera_rows(tmp_path)]
    rows += [rows[0] | {"y": 2.5, "h": 0}, rows[1] | {"w": -3}]
    assert import_table(tmp_path, rows).user_error.count("a box with no area") == 2
    summary = import_table(tmp_path, rows, "--skip-bad").json
    assert (summary["train"]["images"], list(summary["skipped"].values())) == (12, ["a box with no area"] * 2)


def test_import_reports_all_problems_in_one_message(tmp_path):
    rows = [row | {"fold": 1, "tracking": 1} for row in create_two_camera_rows(tmp_path)]
    rows[0]["split"], rows[1]["identity"], rows[2]["identity"], rows[3]["camera"] = "trian", "", "car7", "North"
    rows[4]["path"] = rows[4]["path"].removesuffix(".jpg")
    message = import_table(tmp_path, rows).user_error
    for cause in (
        "'tracking' gives track",
        "line 2: Unknown split 'trian'",
        "line 3: identity is empty",
        "cameras 'North' and 'north'",
        "both training and test would inflate the scores: car7",
        "lacks its suffix .jpg",
    ):
        assert cause in message


@pytest.mark.parametrize(
    ("change_path", "hint"),
    [
        (lambda path: path.removesuffix(".jpg"), "lacks its suffix .jpg"),
        (lambda path: path.replace(".jpg", ".png"), "has the wrong suffix"),
        (str.upper, "letter case"),
        (lambda path: path.removeprefix("images/"), "images. Add --root"),
        (lambda path: f"D:\\data\\{path}", "add --root"),
        (lambda path: f"https://example.org/{path}", "is a URL"),
    ],
)
def test_import_diagnoses_missing_files(tmp_path, change_path, hint):
    rows = [row | {"path": change_path(row["path"])} for row in create_two_camera_rows(tmp_path)]
    assert hint in import_table(tmp_path, rows).user_error


@pytest.mark.parametrize("prefix", ["", "/home/other/data/", "D:\\data\\"])
def test_import_resolves_paths_from_root_option(tmp_path, workspace_root, prefix):
    rows = create_two_camera_rows(tmp_path / "elsewhere")
    import_table(
        tmp_path, [row | {"path": prefix + row["path"]} for row in rows], "--root", tmp_path / "elsewhere"
    ).check()
    assert set(Dataset.open(workspace_root, "cars").index["name"].to_pylist()) == {row["path"] for row in rows}


def test_import_rejects_options_that_have_no_effect(tmp_path):
    message = import_table(tmp_path, create_two_camera_rows(tmp_path), "--min-frame-gap", 5).user_error
    assert "--min-frame-gap cannot be used" in message
