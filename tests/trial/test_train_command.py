"""`reid train`, and what it stores."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest
import timm
import torch

from reid.methods.baseline import Baseline
from reid.sweep.local_trial import LocalTrial
from reid.training import trainer
from reid.training.train_step import TrainStep
from tests.helpers import TINY, create_two_camera_rows, format_set_options, run_cli, snapshot_directory, write_csv


def run_train(*options, method="baseline", dataset="synthetic", **overrides):
    settings = format_set_options(TINY | overrides)
    return run_cli("train", "--dataset", dataset, "--method", method, "--json", *settings, *options)


def train_trial(*options, **overrides):
    """Return the id of the trained trial."""
    return run_train(*options, **overrides).json["trial"]


def import_rows(file, rows, *options, name="cars"):
    return run_cli("data", "import", write_csv(file, rows), "--name", name, "--json", *options).json


def corrupt_byte(file, index):
    content = bytearray(file.read_bytes())
    content[index] ^= 1
    file.write_bytes(content)


def test_train_does_nothing_the_second_time(workspace):
    first = run_train()
    assert re.search(r"Epoch 2/2: loss [\d.]+ \(identity [\d.]+, triplet [\d.]+\), [\d,]+ images/s", first.err)
    before = snapshot_directory(workspace)
    assert run_train().json == first.json
    assert snapshot_directory(workspace) == before
    assert not list(workspace.glob("trials/*/attempts/*/epoch-*"))


def test_trial_id_depends_only_on_what_determines_the_weights(monkeypatch, workspace_root):
    def get_trial_id(root=workspace_root, **overrides):
        settings = {"dataset": "synthetic", "method": "baseline"}
        return LocalTrial.from_settings(root, settings, TINY | overrides).request.trial.id

    default_id = get_trial_id()
    assert re.fullmatch(r"synthetic-baseline-clean-s0-[0-9a-f]{12}", default_id)
    neutral = [{"depth": "dpt"}, {"lr": "3.5e-4"}, {"synthetic_test_identities": 3}, {"evaluate.rerank": True}]
    assert {get_trial_id(**overrides) for overrides in neutral} == {default_id}
    assert get_trial_id(type(workspace_root).from_uri("elsewhere")) == default_id

    relevant = [{"lr": 1e-3}, {"seed": 1}, {"synthetic_identities": 9}, {"validation": 2}, {"weather": "fog"}]
    trial_ids = [get_trial_id(**overrides) for overrides in [*relevant, {"weather": "fog", "weather_seed": 1}]]
    for owner, attribute in ((Baseline, "version"), (trainer, "VERSION")):
        monkeypatch.setattr(owner, attribute, 99)
        trial_ids.append(get_trial_id())
    assert len({trial_id[-12:] for trial_id in [default_id, *trial_ids]}) == len(trial_ids) + 1


def test_train_identifies_a_weight_file_by_its_content(tmp_path, workspace):
    torch.save(timm.create_model("test_resnet").state_dict(), "first.pth")
    shutil.copy("first.pth", "moved.pth")
    first_id = train_trial(pretrained="first.pth", epochs=0)
    assert train_trial(pretrained="moved.pth", epochs=0) == first_id
    torch.manual_seed(12345)
    torch.save(timm.create_model("test_resnet").state_dict(), "first.pth")
    assert train_trial(pretrained="first.pth", epochs=0) != first_id
    assert not any(str(tmp_path).encode() in content for content in snapshot_directory(workspace).values() if content)


def test_train_adds_a_test_weather_without_training(monkeypatch):
    trial_id = train_trial()
    monkeypatch.delattr(trainer.Trainer, "run_epochs")
    output = run_train(**{"evaluate.weather": ["clean", "rain"], "evaluate.gallery_weather": "clean"}).json
    clean, rain = output["results"]
    assert output["trial"] == trial_id
    assert [(row["test_weather"], row["gallery_weather"]) for row in (clean, rain)] == [
        ("clean", "clean"),
        ("rain", "clean"),
    ]
    assert clean["mAP"] != rain["mAP"]


def test_train_stores_per_query_results_and_eval_reproduces_them(workspace):
    trained = run_train("--weather", "fog").json
    (queries_file,) = workspace.glob("trials/*/attempts/*/evaluations/*.parquet")
    queries = pq.read_table(queries_file)
    assert len(queries) == 18
    assert 100 * queries["average_precision"].to_numpy().mean() == pytest.approx(trained["results"][0]["mAP"])
    departures = json.loads((workspace / "trials" / trained["trial"] / "trial.json").read_text())["departures"]
    assert departures["epochs"] == {"published": 120, "used": 2}
    assert departures["depth"] == {"published": "dpt", "used": "ground"}
    assert "lr" not in departures

    (model_file,) = workspace.glob("trials/*/attempts/*/model.safetensors")
    from_trial = run_cli("eval", trained["trial"][-6:], "--rerank", "--json").json
    assert run_cli("eval", model_file, "--rerank", "--json").json == from_trial
    plain, reranked = from_trial["results"]
    assert (plain["rerank"], reranked["rerank"], plain.pop("condition")) == (False, True, "fog-ground-seed0-v1")
    assert plain.items() <= trained["results"][0].items()

    corrupt_byte(model_file, -1)
    assert "damaged" in run_cli("eval", trained["trial"], "--weather", "rain").user_error


def test_train_scratch_equals_a_stored_run_and_stores_no_trial(workspace):
    scratch = run_train("--scratch").json
    assert run_train("--scratch", "--max-steps", "2").check().err.count("Epoch") == 1
    assert not (workspace / "trials").exists()
    assert scratch["results"][0].items() <= run_train().json["results"][0].items()


def test_train_validation_between_epochs_does_not_change_the_result():
    validated = run_train(validation=2, **{"evaluate.every": 1})
    assert len(re.findall(r"Epoch \d/2.*synthetic/validation/clean/mAP", validated.err)) == 2
    assert validated.json == run_train("--workspace", "elsewhere", validation=2).json
    assert "no validation identities" in run_train(**{"evaluate.every": 1}).user_error
    test_only = run_train(validation=2, **{"evaluate.validation": False}).json
    assert [[row["split"] for row in output["results"]] for output in (validated.json, test_only)] == [
        ["test", "validation"],
        ["test"],
    ]


@pytest.mark.parametrize(("is_damaged", "resumed_epoch"), [(False, 3), (True, 2)])
def test_train_resumes_to_the_same_weights(monkeypatch, workspace, tmp_path, is_damaged, resumed_epoch):
    run_step = TrainStep.__call__

    def interrupt_last_epoch(step, batch):
        if batch.clock.epoch == 3:
            raise KeyboardInterrupt
        return run_step(step, batch)

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", interrupt_last_epoch)
        assert run_train(epochs=4).code == 130
    if is_damaged:
        corrupt_byte(max(workspace.glob("trials/*/attempts/*/epoch-*")), -1)
    resumed = run_train(epochs=4)
    assert f"Continuing after epoch {resumed_epoch}." in resumed.err
    assert ("is damaged" in resumed.err) == is_damaged
    assert resumed.json == run_train("--workspace", "reference", epochs=4).json
    actual, expected = (next(root.rglob("model.safetensors")) for root in (workspace, tmp_path / "reference"))
    assert actual.read_bytes() == expected.read_bytes()


def test_eval_rejects_a_damaged_weather_shard(workspace):
    trial_id = train_trial("--weather", "fog", epochs=0)
    for shard in workspace.glob("derived/*/*.parquet"):
        corrupt_byte(shard, 900)
    assert "is missing or damaged" in run_cli("eval", trial_id, "--rerank").user_error


def test_train_reports_the_step_of_a_non_finite_loss(workspace):
    result = run_train(lr=1e30)
    assert result.code == 1
    assert re.search(r"became (nan|inf) at step \d, in epoch 1", result.err)
    assert not list(workspace.glob("trials/*/trained.json"))


def test_train_rejects_too_few_identities_for_a_batch():
    assert "takes 16 identities for each batch, but 'synthetic' has 8" in run_train(batch_identities=16).user_error


@pytest.mark.parametrize(("method", "weather"), [("baseline", "fog"), ("adasp", "clean"), ("baseline", "mixed")])
def test_train_scores_zero_epochs_without_a_training_split(tmp_path, method, weather):
    import_rows(tmp_path / "labels.csv", create_two_camera_rows(tmp_path, train=0))
    output = run_train("--weather", weather, dataset="cars", method=method, epochs=0).json
    assert {row["queries"] for row in output["results"]} == {3}
    assert run_cli("eval", output["trial"], "--json").json["results"][0]["mAP"] == output["results"][0]["mAP"]
    assert "has 0 for training" in run_train(dataset="cars", method=method).user_error


def test_train_transfers_to_another_dataset_and_keeps_results_of_replaced_data(tmp_path, workspace):
    rows = create_two_camera_rows(tmp_path)
    import_rows(tmp_path / "labels.csv", rows)
    first = run_train(dataset="cars", **{"evaluate.datasets": ["synthetic"]}).json
    assert [(row["test_dataset"], row["queries"]) for row in first["results"]] == [("cars", 3), ("synthetic", 18)]

    before = snapshot_directory(workspace / "trials")
    import_rows(tmp_path / "labels.csv", rows[2:], "--replace")
    assert "the dataset was replaced" in run_cli("train", "--trial", first["trial"]).user_error
    assert train_trial(dataset="cars") != first["trial"]
    assert before.items() <= snapshot_directory(workspace / "trials").items()


def test_train_uses_an_imported_weather_copy_instead_of_generating_it(tmp_path, workspace):
    import_rows(tmp_path / "labels.csv", create_two_camera_rows(tmp_path))
    run_cli("weather", "apply", "images", "foggy/images", "--weather", "fog", "--depth", "ground").check()
    run_cli("data", "import", "foggy", "--name", "cars", "--weather", "fog", "--format", "folders").check()
    imported_id = train_trial("--weather", "fog", dataset="cars")
    assert not (workspace / "derived").exists()
    assert train_trial("--weather", "fog", dataset="cars", ready_made=False) != imported_id
    first, second = (json.loads(file.read_text())["history"] for file in workspace.glob("trials/*/trained.json"))
    assert first[-1]["losses"] == second[-1]["losses"]


def test_eval_embeds_images_that_splits_share_once(tmp_path, monkeypatch):
    from tests.ingest.test_benchmark_readers import create_paper_vru, import_benchmark

    import_benchmark(create_paper_vru(tmp_path / "VRU"))
    trial_id = train_trial(dataset="bench", epochs=0)
    batch_sizes, embed = [], Baseline.embed
    monkeypatch.setattr(Baseline, "embed", lambda self, images: batch_sizes.append(len(images)) or embed(self, images))
    assert len(run_cli("eval", trial_id, "--rerank", "--json").json["results"]) == 6
    assert sum(batch_sizes) == 12


def test_eval_rejects_the_models_training_images(tmp_path):
    rows = create_two_camera_rows(tmp_path)
    import_rows(tmp_path / "a.csv", rows)
    trial_id = train_trial(dataset="cars", epochs=1)
    reversed_splits = [row | {"split": other["split"]} for row, other in zip(rows, rows[::-1], strict=True)]
    import_rows(tmp_path / "b.csv", reversed_splits, name="other")
    assert "6 of the 6 images" in run_train(dataset="cars", **{"evaluate.datasets": ["other"]}).user_error
    assert "training images" in run_cli("eval", trial_id, "--dataset", "other").user_error
    import_rows(tmp_path / "b.csv", reversed_splits, "--replace")
    assert "training images" in run_cli("eval", trial_id).user_error


def test_import_keeps_weather_copies_only_if_the_images_are_unchanged(tmp_path):
    rows = create_two_camera_rows(tmp_path)
    import_rows(tmp_path / "a.csv", rows)
    run_cli("weather", "apply", "images", "fog/images", "--weather=fog", "--depth=ground").check()
    run_cli("data", "import", shutil.copy("a.csv", "fog"), "--name", "cars", "--weather", "fog").check()
    assert import_rows(tmp_path / "a.csv", rows, "--replace")["weather_copies"] == ["fog"]
    replaced = import_rows(tmp_path / "a.csv", create_two_camera_rows(tmp_path, train=5), "--replace")
    assert "Import the copies again" in replaced["notes"][-1]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [("red van", "red\xa0van", "both training and test"), ("7", "7.0", "spell them alike")],
)
def test_import_rejects_one_identity_spelled_two_ways_across_splits(tmp_path, first, second, cause):
    names = {"car0": first, "car8": second}
    rows = [row | {"identity": names.get(row["identity"], row["identity"])} for row in create_two_camera_rows(tmp_path)]
    assert cause in run_cli("data", "import", write_csv(tmp_path / "a.csv", rows), "--name", "cars").user_error
