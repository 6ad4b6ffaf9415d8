import numpy as np
import pytest
import torch

from reid.errors import UserError
from reid.methods import TrainingSetInfo
from reid.training.loader import find_mix_index
from reid.trial.config import Trial
from reid.trial.data_config import DataConfig, DatasetCache
from tests.helpers import create_two_camera_rows, run_cli, write_csv
from tests.methods.helpers import create_config, create_trainer, run_train, write_method

RECORDING_METHOD = """
    attribute_columns = ("altitude", "color")
    batches, weights = [], []

    def weathers(self, mix, count, rng):
        return (["night:5", "clean"] * count)[:count]

    def compute_losses(self, batch):
        self.batches.append(batch)
        self.weights.append(self.classifier.weight.clone())
        return self.losses(batch.images, batch.labels)

    def after_step(self, clock):
        assert not torch.is_grad_enabled()
        self.weights.append(self.classifier.weight.clone())
"""
CAMERA_METHOD = """
    def embed(self, images, cameras):
        return torch.eye(self.training_set.camera_count + 1)[cameras]

    def losses(self, images, labels):
        return {"zero": 0 * self.network(images).mean()}

    def distance(self, query, gallery):
        with open("cameras.txt", "w") as file:
            print(query.argmax(1).unique().tolist(), gallery.argmax(1).unique().tolist(), file=file)
        return torch.cdist(query, gallery)
"""


def import_cars(directory, name="cars", colors=("red", "blue", "")):
    rows = create_two_camera_rows(directory, prefix=name)
    rows = [row | {"altitude": index + 0.5, "color": colors[index % 3]} for index, row in enumerate(rows)]
    run_cli("data", "import", write_csv(directory / f"{name}.csv", rows), "--name", name, "--replace").check()


def open_cars(workspace_root):
    return DatasetCache(workspace_root).open("cars", DataConfig(dataset="cars"))


def test_batch_describes_each_image(tmp_path, workspace_root, cpu):
    import_cars(tmp_path)
    dataset = open_cars(workspace_root)
    config = create_config(write_method(RECORDING_METHOD), dataset="cars", weather="mixed", mix=["night", "clean"])
    trainer = create_trainer(config, dataset, cpu)
    list(trainer.run_epochs())
    info = trainer.method.training_set
    assert (info.image_count, info.camera_count, info.attributes) == (12, 2, {"altitude": (), "color": ("blue", "red")})

    assert len(trainer.method.batches) == 2
    for batch in trainer.method.batches:
        rows = dataset.train_rows[batch.indices.numpy()]
        index, attributes = dataset.index.take(rows).to_pydict(), dataset.attributes.take(rows).to_pydict()
        assert [info.cameras[label] for label in batch.cameras] == index["camera"]
        assert len(set(zip(batch.labels.tolist(), index["identity"], strict=True))) == len(batch.labels.unique()) == 4
        assert batch.attributes["altitude"].tolist() == attributes["altitude"]
        assert [(*info.attributes["color"], None)[label] for label in batch.attributes["color"]] == attributes["color"]
        assert [info.weathers[label] for label in batch.weathers] == ["night", "clean"] * 4
        assert batch.images[0::2].mean() < batch.images[1::2].mean() - 0.3

    before_first, after_first, before_second, _ = trainer.method.weights
    assert not torch.equal(before_first, after_first)
    assert torch.equal(after_first, before_second)


def test_attributes_change_id_only_of_method_that_reads_them(tmp_path, workspace_root):
    configs = [create_config(name, dataset="cars") for name in ("baseline", write_method(RECORDING_METHOD))]
    ids = []
    for colors in (("red", "blue", ""), ("blue", "red", "")):
        import_cars(tmp_path, colors=colors)
        ids.append([Trial(config, open_cars(workspace_root)).id for config in configs])
    assert ids[0][0] == ids[1][0]
    assert ids[0][1] != ids[1][1]


def test_missing_attribute_column_is_rejected(dataset):
    with pytest.raises(UserError, match="Did you mean 'altitude'"):
        _ = Trial(create_config(write_method("    attribute_columns = ('altitud',)")), dataset).id


def test_embed_gets_training_camera_labels_and_unknown_label_on_other_dataset(tmp_path, workspace_root):
    import_cars(tmp_path)
    import_cars(tmp_path, "vans")
    trial_id = run_train(write_method(CAMERA_METHOD), dataset="cars").json["trial"]
    cameras = (
        Trial(create_config("small.py", dataset="cars"), open_cars(workspace_root)).describe_training_set().cameras
    )
    assert (tmp_path / "cameras.txt").read_text() == f"[{cameras.index('north')}] [{cameras.index('south')}]\n"
    run_cli("eval", trial_id, "--method", "small.py", "--dataset", "vans").check()
    assert (tmp_path / "cameras.txt").read_text() == "[2] [2]\n"


def test_encode_cameras_marks_unseen_cameras_as_unknown():
    info = TrainingSetInfo(1, cameras=("south", "north"), dataset="cars")
    np.testing.assert_array_equal(info.encode_cameras("cars", ["north", "west", "south"]), [1, 2, 0])


@pytest.mark.parametrize(("weather", "expected"), [("fog:2", 0), ("fog:4", 1), ("snow:5", 2), ("clean", -1)])
def test_find_mix_index_prefers_exact_name_and_then_kind(weather, expected):
    assert find_mix_index(weather, ("fog:2", "fog:4", "snow")) == expected


CURRICULUM_METHOD = """
    epoch, seen_epochs = -1, []

    def after_step(self, clock):
        self.epoch = clock.epoch

    def weathers(self, mix, count, rng):
        self.seen_epochs.append(self.epoch)
        return ["clean"] * count
"""


def test_user_weathers_hook_sees_state_of_previous_step(dataset, cpu):
    trainer = create_trainer(create_config(write_method(CURRICULUM_METHOD), weather="mixed", epochs=4), dataset, cpu)
    list(trainer.run_epochs())
    assert trainer.method.seen_epochs == [-1, 0, 1, 2]
