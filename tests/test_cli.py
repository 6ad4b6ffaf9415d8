import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from rich.cells import cell_len

from reid import __version__
from reid.cli.common import format_table
from tests.helpers import COMMAND, DATA, RECIPE, ROOT, TINY, format_set_options, run_cli, run_cli_subprocess, save_image
from tests.methods.helpers import SMALL_METHOD

TRAIN_ADASP = ["train", "--dataset", "synthetic", "--method", "adasp"]
SMALL_DATA = format_set_options(DATA | RECIPE)


def list_imported_modules(*arguments):
    script = "import sys\nfrom reid.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(process.stderr.split())


def test_help_imports_no_large_library():
    assert not list_imported_modules("--help") & {"torch", "pyarrow", "numpy", "pydantic", "ray", "mlflow"}


def test_data_list_does_not_import_torch():
    assert "torch" not in list_imported_modules("data", "list")


def test_train_imports_neither_ray_nor_mlflow():
    imported = list_imported_modules(
        "train", "--dataset", "synthetic", "--method", "baseline", *format_set_options(TINY)
    )
    assert "torch" in imported
    assert not imported & {"ray", "mlflow"}


@pytest.mark.parametrize(("command", "expected_code"), [("--version", 0), ("nothing", 2)])
def test_program_runs_exit_handlers_and_flushes_output(command, expected_code):
    script = (
        "import atexit, reid.cli\n"
        "from reid.__main__ import run_program\n"
        "main = reid.cli.main\n"
        "reid.cli.main = lambda: (atexit.register(print, 'handled', end=''), main())\n"
        "run_program()"
    )
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    process = subprocess.run([sys.executable, "-c", script, command], capture_output=True, text=True, env=environment)
    assert process.returncode == expected_code
    assert process.stdout.endswith("handled")


@pytest.mark.parametrize(("redirection", "expected_code"), [(">&-", 0), (">/dev/full", 120)])
def test_program_prints_no_traceback_when_output_cannot_be_flushed(redirection, expected_code):
    command = f"unset PYTHONUNBUFFERED; {shlex.join(COMMAND)} --version {redirection}"
    process = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert process.returncode == expected_code
    assert "Traceback" not in process.stderr


def test_program_flushes_file_that_user_method_left_open(tmp_path):
    log_file, method_file = tmp_path / "log.txt", tmp_path / "small.py"
    method_file.write_text(f"{SMALL_METHOD}\nlog = open({str(log_file)!r}, 'w')\nlog.write('buffered')\n")
    sweep_file = tmp_path / "sweep.yaml"
    sweep_file.write_text("grid: {dataset: synthetic, method: small.py}")
    run_cli_subprocess("sweep", sweep_file, "--dry-run").check()
    assert log_file.read_text() == "buffered"


def test_version_option_prints_version():
    assert run_cli("--version").check().out.split() == ["reid", __version__]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["train", "--dataset", "absent", "--method", "baseline"], "reid data import SOURCE --name absent"),
        (["train", "--dataset", "synthetic", "--method", "adsp"], "Did you mean 'adasp'"),
        ([*TRAIN_ADASP, "--weather", "fgo", *SMALL_DATA], "Did you mean 'fog'"),
        ([*TRAIN_ADASP, "--set", "epochs"], "key=value"),
        ([*TRAIN_ADASP, "--max-steps", "1", *SMALL_DATA], "--scratch"),
        (["train", "--dataset", "../up", "--method", "adasp"], "cannot be a name"),
        (["sweep", "nothing"], "shipped sweeps: allweather, demo"),
        (["status", "nothing"], "No sweep named 'nothing'"),
        (["eval", "nothing"], "neither a file nor a trial"),
        (["ui"], "No sweep has been launched"),
        (["data", "list", "--workspace", "ftp://host/directory"], "directory or an s3:// URI"),
    ],
)
def test_cli_reports_cause_of_invalid_input(arguments, expected_message):
    assert expected_message in run_cli(*arguments).user_error


@pytest.mark.parametrize("command", [["sweep"], ["status"], ["eval"], ["data", "import"], ["clean", "--workspace"]])
def test_cli_rejects_argument_that_is_not_utf8(command):
    assert r"'caf\xe9' is not valid UTF-8" in run_cli(*command, os.fsdecode(b"caf\xe9")).user_error


@pytest.mark.parametrize(
    "command",
    [
        "data import crops --name cars",
        "weather apply crops foggy --weather fog --depth ground",
        "embed model.safetensors crops --out gallery.parquet",
        "search model.safetensors crops/car0/0.jpg --gallery crops",
    ],
)
def test_cli_names_listed_file_that_is_not_utf8(tmp_path, command):
    shutil.copy(*ROOT.glob("tests/stored/format-1/trials/*/attempts/*/model.safetensors"), tmp_path)
    names = [f"car{identity}/{index}.jpg" for identity in range(6) for index in range(2)]
    for name in [*names, os.fsdecode(b"car0/caf\xe9.jpg")]:
        save_image(tmp_path / "crops" / name, key=ascii(name))
    assert re.search(r"caf\\xe9\.jpg.*UTF-8", run_cli(*command.split()).user_error)


def test_format_table_keeps_long_cells_and_markup_literal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    long_text = "word " * 60 + "end"
    lines = format_table(["[b]name", "mAP"], [["[red]x[/] :car:", 1], [long_text, 100.5], ["車", 2]]).splitlines()
    assert [line.split() for line in (lines[0], *lines[2:])] == [
        ["[b]name", "mAP"],
        ["[red]x[/]", ":car:", "1"],
        [*long_text.split(), "100.5"],
        ["車", "2"],
    ]
    assert len({cell_len(line) for line in lines}) == 1
