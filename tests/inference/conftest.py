import contextlib
import shutil

import pytest

from tests.helpers import TINY, create_two_camera_rows, format_set_options, run_cli, write_csv


@pytest.fixture(scope="session")
def trained_directory(tmp_path_factory):
    """A directory with `images/`, a workspace with one trial that has validation identities, and its export."""
    directory = tmp_path_factory.mktemp("inference")
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setenv("REID_WORKSPACE", "workspace")
        csv_file = write_csv(directory / "cars.csv", create_two_camera_rows(directory, train=14, test=12))
        run_cli("data", "import", csv_file, "--name", "cars").check()
        options = format_set_options(TINY | {"validation": 8, "evaluate.weather": ["clean", "fog"]})
        output = run_cli("train", "--dataset=cars", "--method=baseline", "--json", *options).json
        output["export"] = run_cli("export", output["trial"], "--out=exported.onnx", "--json").json
    return directory, output


@pytest.fixture
def trained(trained_directory, tmp_path):
    """Copy `trained_directory` to the working directory, and return the JSON output of `reid train`."""
    directory, output = trained_directory
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    return output


@pytest.fixture
def trial(trained):
    return trained["trial"]
