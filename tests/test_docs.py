"""The examples and links in the documentation, and the package metadata."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import jsonschema
import pytest
import typer

from reid.cli import app
from reid.utils.yaml_loader import parse_yaml
from tests.helpers import ROOT, TINY, create_two_camera_rows, run_cli, run_sweep_in_process, write_csv, write_sweep

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHIPPED_SWEEPS = sorted(ROOT.glob("sweeps/*.yaml"))


def extract_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def extract_commands(page):
    lines = [
        shlex.split(line, comments=True) for block in extract_code_blocks(page, "bash") for line in block.splitlines()
    ]
    return [line[1:] for line in lines if line[:1] == ["reid"]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_has_valid_commands_and_links(page):
    for arguments in extract_commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("reid", arguments)
    relative_links = re.findall(r"\]\((?!https://)(\S+?)\)", page.read_text())
    for path, _, anchor in (link.partition("#") for link in relative_links):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_use_and_statistics_examples_run(tmp_path, workspace):
    rows = create_two_camera_rows(tmp_path / "crops")
    (tmp_path / "car.jpg").symlink_to(tmp_path / "crops" / rows[0]["path"])
    plan = run_sweep_in_process(write_sweep(tmp_path / "demo.yaml", {"method": ["baseline", "allweather"]}), workspace)
    for arguments in extract_commands(ROOT / "docs/use.md") + extract_commands(ROOT / "docs/statistics.md"):
        run_cli(*(next(iter(plan.trials)) if argument == "MODEL" else argument for argument in arguments)).check()
    assert {"gallery.parquet", "matches.png", "model.onnx", "model.card.md"} <= set(os.listdir())


@pytest.mark.slow
def test_python_example_runs_without_main_guard(tmp_path):
    write_csv(tmp_path / "cars.csv", create_two_camera_rows(tmp_path))
    write_sweep(tmp_path / "study.yaml", settings=TINY | {"synthetic_identities": 140})  # enough to start processes
    (example,) = extract_code_blocks(ROOT / "docs/use.md", "python")
    second_sweep = 'print(len(reid.run_sweep("study.yaml", overrides={"seed": [0, 1]})), *positions[:, 0])'
    Path("script.py").write_text(example + second_sweep)
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    score, row_count, *nearest = map(float, process.stdout.split())
    assert score == sum(50 if position == query else 25 for query, position in enumerate(nearest))
    assert row_count == 2


@pytest.mark.parametrize(
    "text", [*(file.read_text() for file in SHIPPED_SWEEPS), extract_code_blocks(ROOT / "docs/sweeps.md", "yaml")[0]]
)
def test_example_sweep_matches_schema_and_plans(text):
    jsonschema.validate(parse_yaml(text, ""), run_cli("schema").json)
    Path("study.yaml").write_text(text)
    assert run_cli("sweep", "study.yaml", "--dry-run", "--json").json["trials"]


@pytest.mark.parametrize("text", ["grids: {}", "grid: {weather: [fgo]}", "set: {epochs: many}", "resources: {gpu: 2}"])
def test_schema_rejects_invalid_sweep(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(parse_yaml(text, ""), run_cli("schema").json)


def test_schema_accepts_every_kind_of_variant():
    text = """
    grid:
      method:
        - {name: ours, label: "Ours (w/ bank)", method: ours.py, grid: {bank_weight: [0, 1], seed: 3}}
        - {name: other, model: other.onnx, set: {image_size: [256, 128], mean: [0.5, 0.5, 0.5], std: [1, 1, 1]}}
        - {name: tuned, method: baseline, space: {batch_instances: {int_uniform: [2, 8], step: 2}}}
      weather: [clean, mixed, glare.py, "glare.py:4"]
      image_size: [[256, 128], 224]
    set: {mix: [clean, glare.py]}
    evaluate: {weather: [glare.py], validation: false}
    search: {budget: 3}
    """
    jsonschema.validate(parse_yaml(text, ""), run_cli("schema").json)


def test_declared_dependencies_match_imports():
    imported = set()
    for node in (node for file in ROOT.glob("reid/**/*.py") for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {
                name.split(".")[0]
                for name in ([node.module] if hasattr(node, "module") else [alias.name for alias in node.names])
            }
    declared = {
        re.match(r"[\w-]+", requirement)[0]
        for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    }
    distributions = packages_distributions()
    providers = [
        {distribution.lower().replace("_", "-") for distribution in distributions[name]}
        for name in imported - {"reid", *sys.stdlib_module_names}
    ]
    assert [names for names in providers if not names & declared] == []
    assert declared - set().union(*providers) == {"onnxscript"}  # torch.onnx imports it


def test_shell_completion_completes_command():
    environment = os.environ | {"_REID_COMPLETE": "complete_bash", "COMP_WORDS": "reid sw", "COMP_CWORD": "1"}
    assert subprocess.run(
        [sys.executable, "-m", "reid"], env=environment, capture_output=True, text=True, check=True
    ).stdout.split() == ["sweep"]
