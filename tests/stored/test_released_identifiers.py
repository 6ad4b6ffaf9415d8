"""Identifiers as the first release computed them. Stored trials, shards and weights are found by them."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from reid.ingest.synthetic import SyntheticSize, open_synthetic
from reid.methods.registry import METHODS
from reid.storage.workspace import Workspace
from reid.weather.conditions import WeatherCondition
from tests.helpers import REFERENCE, run_cli, run_cli_subprocess

STORED = Path(__file__).parent
RELEASED = json.loads((REFERENCE / "released.json").read_text())


@pytest.fixture
def stored_workspace(workspace, tmp_path):
    shutil.copytree(STORED / "format-1", workspace)
    shutil.copy(STORED / "small.py", tmp_path)
    return workspace


def write_sweep_file(content):
    Path("pins.yaml").write_text(json.dumps(content))
    return "pins.yaml"


@pytest.mark.parametrize("trial", RELEASED["trials"], ids=lambda trial: trial["id"])
def test_trial_id_is_unchanged(trial, stored_workspace):
    if trial["settings"]["dataset"] == "synthetic":
        open_synthetic(Workspace.from_uri(stored_workspace), SyntheticSize(8, 6, 4))
    planned = run_cli("sweep", write_sweep_file({"set": trial["settings"]}), "--dry-run", "--json").json["trials"]
    assert [row["trial"] for row in planned] == [trial["id"]]


@pytest.mark.parametrize("condition", RELEASED["conditions"], ids=lambda condition: condition["key"])
def test_condition_key_is_unchanged(condition):
    assert WeatherCondition(**condition["arguments"]).key == condition["key"]


def test_evaluation_fingerprints_are_unchanged(stored_workspace):
    (trial,) = stored_workspace.glob("trials/*-baseline-*")
    evaluate = RELEASED["evaluations"]["evaluate"]
    options = [f"--weather={name}" for name in evaluate["weather"]]
    options += [f"--gallery-weather={name}" for name in evaluate["gallery_weather"]]
    assert run_cli("eval", trial.name, "--rerank", *options).code == 0
    stored = {file.stem for file in trial.glob("attempts/*/evaluations/*.json")}
    assert stored == set(RELEASED["evaluations"]["fingerprints"])


@pytest.mark.parametrize("name", RELEASED["state_dicts"])
def test_state_dict_keys_and_shapes_are_unchanged(name):
    with torch.device("meta"):
        method = METHODS[name](METHODS[name].Settings(pretrained=False), 5)
    keys = sorted(f"{key} {list(tensor.shape)}" for key, tensor in method.state_dict().items())
    digest = hashlib.sha256("\n".join(keys).encode()).hexdigest()
    assert {"count": len(keys), "sha256": digest} == RELEASED["state_dicts"][name]


@pytest.mark.slow
def test_search_resumes_from_proposals_under_the_released_key(stored_workspace):
    proposal = {"lr": 0.001234, "weight_decay": 0.01}
    file = stored_workspace / "sweeps" / "search" / f"proposals-{RELEASED['search']['proposal_key']}.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"format": 1, "proposals": [proposal]}))
    candidates = run_cli_subprocess("sweep", write_sweep_file(RELEASED["search"]["sweep"]), "--json").json["search"][
        "candidates"
    ]
    assert [candidate["settings"] for candidate in candidates] == [proposal]
