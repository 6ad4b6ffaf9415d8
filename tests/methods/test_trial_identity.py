"""Equal trial ids mean equal training, and edits that cannot change training keep the id."""

import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import reid
from reid.data.batches import IMAGENET_MEAN
from reid.data.dataset import Dataset
from reid.errors import UserError
from reid.methods import TrainingSetInfo
from reid.models.input_spec import get_input_spec, read_timm_input_spec
from reid.runtime.device import Device
from reid.trial import identity
from reid.trial.config import Trial
from tests.helpers import ROOT, run_cli, snapshot_directory
from tests.methods.helpers import SMALL_METHOD, create_config, create_trainer, run_train, write_method

WITH_HELPER = (
    "    def embed(self, images): return helper.transform(self.network(images).relu().mean((2, 3)))\nimport helper\n"
)
WITH_BACKBONE = """
    def __init__(self, settings, identities):
        from reid.models import Backbone

        super().__init__(settings, identities)
        self.backbone = Backbone("test_vit", settings.image_size, settings.pretrained)
"""
WITH_EXPLICIT_MEAN = f"""
    from reid.methods import Preprocessing

    preprocessing = Preprocessing(mean={IMAGENET_MEAN})
"""
WEATHERS = ["snow", "snow:3", "snow:2", "fog", "fog:3"]


def get_trial_id(dataset, name, **overrides):
    return Trial(create_config(name, **overrides), Dataset(dataset.workspace, dataset.record)).id


def write_helper(expression, comment=""):
    Path("helper.py").write_text(f"def transform(features):{comment}\n    return {expression}\n")


def test_helper_edit_trains_new_trial_and_comment_edit_does_not(workspace):
    write_method(WITH_HELPER)
    write_helper("features")
    original = run_train("small.py").json
    stored_files = snapshot_directory(workspace / "trials")
    write_method(WITH_HELPER + "\n\n# A comment.\n")
    write_helper("(features)", "  # A comment.")
    assert run_train("small.py").json == original
    assert snapshot_directory(workspace / "trials") == stored_files
    assert "differs" not in run_cli("eval", original["trial"], "--method", "small.py").check().err

    write_helper("features[:, :1].expand(-1, 8)")
    edited = run_train("small.py").json
    assert edited["trial"] != original["trial"]
    assert edited["results"][0]["mAP"] < original["results"][0]["mAP"]


def test_eval_with_edited_code_warns_and_keeps_stored_scores(workspace):
    write_method(WITH_HELPER)
    write_helper("features")
    trained = run_train("small.py").json
    command = ("eval", trained["trial"], "--json", "--weather", "clean", "--weather", "night", "--method")
    assert "runs no code that you do not name" in run_cli(*command[:-1]).user_error
    stored_files = snapshot_directory(workspace / "trials")

    write_helper("features[:, :1].expand(-1, 8)")
    edited = run_cli(*command, "small.py")
    assert "differs from the code that trained" in edited.err
    assert edited.json["results"][0]["mAP"] < trained["results"][0]["mAP"]
    assert snapshot_directory(workspace / "trials") == stored_files

    Path("small.py").write_text(SMALL_METHOD.replace("8", "9"))
    assert "do not fit" in run_cli(*command, "small.py").user_error
    original = run_cli(*command, workspace / "trials" / trained["trial"] / "source" / "small.py")
    assert "differs" not in original.err
    assert original.json["results"][0]["mAP"] == trained["results"][0]["mAP"]


def test_comment_edit_keeps_id_of_trial_stored_by_first_release(workspace):
    stored = ROOT / "tests" / "stored"
    shutil.copytree(stored / "format-1", workspace)
    shutil.copy(stored / "study.yaml", ".")
    Path("small.py").write_text("# A comment.\n" + (stored / "small.py").read_text())
    planned = {row["trial"] for row in run_cli("sweep", "study.yaml", "--dry-run", "--json").json["trials"]}
    assert planned == {directory.name for directory in (workspace / "trials").iterdir()}


def test_default_severity_is_one_trial_unless_method_chooses_weathers(dataset):
    assert get_trial_id(dataset, "baseline", weather="snow") == get_trial_id(dataset, "baseline", weather="snow:3")
    assert get_trial_id(dataset, "baseline", weather="fog") != get_trial_id(dataset, "baseline", weather="fog:3")
    for name, expected_count in (("baseline", 1), ("allweather", 2)):
        ids = {get_trial_id(dataset, name, weather="mixed", mix=["clean", snow]) for snow in ("snow", "snow:3")}
        assert len(ids) == expected_count


def store_record_under_id(dataset, config, trial_id):
    directory = dataset.workspace.trials_directory / trial_id
    Trial(config, dataset).build_record().save(directory / "trial.json")
    return directory


def test_stored_trial_with_explicit_default_severity_is_reused(dataset):
    stored_id = get_trial_id(dataset, "baseline", weather="snow").replace("-snow-", "-snow3-")
    directory = store_record_under_id(dataset, create_config("baseline", weather="snow:3"), stored_id)
    assert {get_trial_id(dataset, "baseline", weather=weather) for weather in ("snow", "snow:3")} == {stored_id}
    directory.delete()


def test_shared_stored_id_belongs_to_the_mix_that_trained_it(dataset):
    stored_id = get_trial_id(dataset, "allweather", mix=["clean", "snow"])
    directory = store_record_under_id(dataset, create_config("allweather", mix=["clean", "snow:3"]), stored_id)
    assert get_trial_id(dataset, "allweather", mix=["clean", "snow:3"]) == stored_id
    assert get_trial_id(dataset, "allweather", mix=["clean", "snow"]) != stored_id
    directory.delete()


@settings(max_examples=12)
@given(
    name=st.sampled_from(["baseline", "allweather"]),
    weathers=st.lists(st.sampled_from(WEATHERS), min_size=1, max_size=2),
    alternatives=st.dictionaries(
        st.sampled_from(["seed", "weather_seed", "ready_made", "illumination", "image_size", "lr"]),
        st.none(),
        max_size=1,
    ),
)
def test_equal_ids_mean_equal_first_losses(name, weathers, alternatives, dataset):
    values = {
        "seed": 1,
        "weather_seed": 1,
        "ready_made": False,
        "illumination": "lime",
        "image_size": [32, 32],
        "lr": 1,
    }
    respelled = [{"snow": "snow:3", "snow:3": "snow", "fog": "fog:3"}.get(weather, weather) for weather in weathers]
    mixes = [["clean", *weathers], [*weathers[::-1], "clean"], ["clean", *respelled]]
    configs_by_id = {}
    for mix, overrides in zip(mixes, [{}, {key: values[key] for key in alternatives}, {}], strict=True):
        config = create_config(name, weather="mixed", mix=mix, epochs=1, **overrides)
        configs_by_id.setdefault(Trial(config, dataset).id, []).append(config)
    for configs in (configs for configs in configs_by_id.values() if len(configs) > 1):
        trainers = [create_trainer(config, dataset, Device.select("cpu", mixed=False)) for config in configs]
        losses = [next(trainer.run_epochs()).losses for trainer in trainers]
        assert all(first == second for first, second in itertools.pairwise(losses))


SET_SETTINGS = """
    class Settings(Recipe):
        parts: set[str] = {"roof", "wheels", "plate", "doors", "lights"}
        groups: dict[str, frozenset[str]] = {"front": frozenset("edcba")}
"""


def test_set_settings_are_stored_and_iterated_in_sorted_order():
    config = pickle.loads(pickle.dumps(create_config(write_method(SET_SETTINGS))))
    expected = ["doors", "lights", "plate", "roof", "wheels"]
    assert config.recipe_values["parts"] == list(config.recipe.parts) == expected
    assert config.recipe_values["groups"] == {"front": list("abcde")}
    assert config.recipe.parts == set(expected)


@pytest.mark.slow
def test_set_settings_give_same_id_in_every_process():
    grid = {"dataset": ["synthetic"], "method": [write_method(SET_SETTINGS)]}
    Path("study.yaml").write_text(json.dumps({"grid": grid, "set": {"synthetic_identities": 16}}))
    command = [sys.executable, "-m", "reid", "sweep", "study.yaml", "--dry-run", "--json"]
    run_train("small.py", synthetic_identities=16, epochs=0).check()
    outputs = [subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert json.loads(outputs[0])["trials"] == json.loads(outputs[1])["trials"]


@pytest.fixture
def vit_weights():
    """A weight file for test_vit, which expects a mean and a standard deviation of 0.5."""
    save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
    return "vit.safetensors"


@pytest.mark.parametrize(
    ("source", "pretrained", "expected_mean"),
    [
        (None, True, (0.5, 0.5, 0.5)),
        (None, False, IMAGENET_MEAN),
        (WITH_BACKBONE, True, (0.5, 0.5, 0.5)),
        (
            WITH_EXPLICIT_MEAN + WITH_BACKBONE,
            True,
            IMAGENET_MEAN,
        ),
    ],
)
def test_backbone_normalization_is_used_and_changes_only_affected_ids(
    source, pretrained, expected_mean, dataset, vit_weights, monkeypatch
):
    name, overrides = (write_method(source), {}) if source else ("adasp", {"backbone": "test_vit"})
    config = create_config(name, pretrained=pretrained and vit_weights, **overrides)
    trial = Trial(config, dataset)
    assert trial.build_method().preprocessing.mean == expected_mean
    trial_id = trial.id
    monkeypatch.setattr(identity, "get_input_spec", lambda name: None)
    assert (Trial(config, dataset).id == trial_id) == (expected_mean == IMAGENET_MEAN)


def test_stored_model_keeps_backbone_normalization(vit_weights):
    trial_id = run_train("baseline", backbone="test_vit", pretrained=vit_weights, epochs=0).json["trial"]
    assert reid.load_model(trial_id).method.preprocessing.std == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("size", [40, [32, 40]])
def test_image_size_must_be_multiple_of_patch_size(size, dataset, monkeypatch):
    config = create_config("baseline", backbone="test_vit", image_size=size)
    trial_id = Trial(config, dataset).id
    with pytest.raises(UserError, match=r"multiple of 16.* Use 32 or 48 in place of 40"):
        Trial(config, dataset).build_method()
    monkeypatch.setattr(identity, "get_input_spec", lambda name: None)
    assert Trial(config, dataset).id != trial_id  # A stored result of these settings must not be reported.


@pytest.mark.parametrize(
    "name",
    [f"resnet{depth}{tag}" for depth in (18, 34, 50, 101, 152) for tag in ("", ".tv_in1k", ".a1_in1k")]
    + ["swin_tiny_patch4_window7_224", "swin_tiny_patch4_window7_224.ms_in22k"],
)
def test_known_input_specs_match_timm(name):
    assert get_input_spec(name) == read_timm_input_spec(name)


def test_backbone_maps_non_square_tokens_to_their_grid():
    backbone = (
        create_config("baseline", backbone="test_vit", image_size=[32, 128]).build_method(TrainingSetInfo(2)).backbone
    )
    images = torch.randn(1, 3, 32, 128)
    maps, tokens = backbone(images), backbone.forward_tokens(images)
    assert maps.shape[2:] == (2, 8)
    torch.testing.assert_close(maps[0, :, 1, 3], tokens[0, 1 + 8 + 3])
