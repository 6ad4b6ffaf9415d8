import re
from pathlib import Path

import pytest
import torch

from reid.errors import UserError
from reid.methods.validation import validate_hooks
from reid.trial.config import Trial
from tests.methods.helpers import SMALL_METHOD, build_small_method, create_config, run_train, write_method

TWO_STAGES = """
    class Settings(Recipe):
        @property
        def total_epochs(self):
            return 2 * self.epochs

    def stages(self):
        from dataclasses import replace
        from reid.methods import BatchLosses

        (stage,) = super().stages()
        return [stage, replace(stage, name="second", losses=%s)]
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("from reid.losses", "from reid.loses", "small.py, line 5: ModuleNotFoundError"),
        ("def embed(self, images):", "def embed(self, images)", "line 15"),
        ("def embed", "def forward", "must define embed"),
        ("def losses", "def loss", "must define losses or compute_losses"),
        ("Small(Method)", "Small", "one subclass of reid.methods.Method, but has none"),
        ("images, labels):", "batch):", "losses must have the signature losses(self, images, labels)"),
        ("self, settings, identities):", "self, settings):", "__init__(self, settings, identities)"),
        ("embed(self, images)", "embed(self, images, views)", "embed(self, images)"),
    ],
)
def test_find_rejects_invalid_method_file(old, new, message):
    Path("small.py").write_text(SMALL_METHOD.replace(old, new))
    with pytest.raises(UserError, match=re.escape(message)):
        create_config("small.py")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("    def after_step(self): ...", "after_step(self, clock)"),
        ("    def distance(self): ...", "distance(self, query, gallery)"),
        ("    rate = 0.1", "rate(self, clock)"),
        ("    preprocessing = {}", "instance of reid.methods.Preprocessing"),
        ("    attribute_columns = 'color'", "must be a tuple of names"),
        ("    class Settings: ...", "subclass of reid.methods.Recipe"),
        ("    class Settings(Recipe):\n        margin: 'flaot' = 1", "the type 'flaot' is not defined"),
        ("    class Settings(Recipe):\n        depth: int = 1", "depth"),
    ],
)
def test_find_rejects_invalid_class_attribute(source, message):
    with pytest.raises(UserError, match=re.escape(message)):
        create_config(write_method(source))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("    def distance(self, query, gallery): return (query - gallery).norm(dim=1)", "small.py, line 20"),
        ("    def distance(self, query, gallery): return torch.cdist(gallery, query)", "returned shape (3, 2)"),
        ("    def distance(self, gallery): return gallery", "return a function"),
        ("    def embed(self, images): return images, images", "embed must return a tensor (3, D)"),
        ("    def embed(self, images, cameras): return torch.eye(2)[cameras + 2]", "embed failed"),
        ("    def rate(self, clock): return [1][clock.epoch]", "rate failed in the check before training. IndexError"),
        ("    def rate(self, clock): return 1 - 2 * clock.epoch", "returned -1 at step 1"),
        ("    def sampler(self): return lambda labels, rng: [[0, 8]]", "indices from 0 to 7"),
        ("    def sampler(self): return lambda labels, rng: []", "one or more batches"),
        ("    def optimizer(self): return None", "must return an Optimizer"),
        ("    def stages(self): return super().stages() * 2", "has 4 epochs in all, but Settings.total_epochs is 2"),
        (TWO_STAGES % "lambda images, labels: images.mean()", "stages()['second'].losses must return a dict"),
        (TWO_STAGES % "BatchLosses(lambda batch: batch.missing)", "AttributeError"),
    ],
)
def test_validate_hooks_rejects_hook_that_would_fail_later(source, message, dataset, cpu):
    trial = Trial(create_config(write_method(source)), dataset)
    with pytest.raises(UserError, match=re.escape(message)):
        validate_hooks(trial.build_method(), trial.build_training_set().labels, cpu)


def test_validate_hooks_changes_neither_method_nor_random_state(dataset, cpu):
    source = TWO_STAGES % "self.losses" + "    def after_step(self, clock): self.network.weight.zero_()"
    trial = Trial(create_config(write_method(source)), dataset)
    method = trial.build_method()
    weight, random_state = method.network.weight.clone(), torch.get_rng_state()
    validate_hooks(method, trial.build_training_set().labels, cpu)
    assert torch.equal(method.network.weight, weight)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_train_checks_hooks_before_first_epoch():
    result = run_train(write_method("    def distance(self, query, gallery): return query"))
    assert result.code != 0
    assert "Small.distance must return a tensor (2, 3)" in result.err
    assert "Epoch" not in result.err


@pytest.mark.parametrize(
    "source",
    [
        "    def distance(self, query, gallery): return torch.cdist(query, gallery, p=1)",
        "    @staticmethod\n    def distance(query, gallery): return torch.cdist(query, gallery, p=1)",
        "    def distance(self, gallery): return lambda query: torch.cdist(query, gallery, p=1)",
        "    distance = staticmethod(lambda gallery: lambda query: torch.cdist(query, gallery, p=1))",
    ],
)
def test_distance_accepts_pairwise_and_prepared_forms(source):
    method = build_small_method(write_method(source))
    assert method.distance(torch.tensor([[0.0, 0], [1, 1]]))(torch.tensor([[1.0, 3]])).tolist() == [[4, 2]]


def test_train_scores_with_pairwise_distance():
    source = "    def distance(self, query, gallery): return %s * torch.cdist(query, gallery)"
    nearest, farthest = (run_train(write_method(source % sign), epochs=0).json["results"][0] for sign in (1, -1))
    assert nearest["mAP"] > farthest["mAP"] + 10
