"""Tiny trials of the built-in methods, and of methods written by a test."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from reid.data.images import encode_png
from reid.methods import TrainingSetInfo
from reid.methods.registry import MethodCode
from reid.training.trainer import Trainer
from reid.trial.config import Trial, TrialConfig
from tests.helpers import DATA, PARSER, RECIPE, REFERENCE, format_set_options, run_cli

STRIPED_MASK = np.tile(np.arange(32, dtype=np.uint8) // 6, (32, 1))
SMALL_METHOD = """
import torch
from torch import nn

from reid.losses import cross_entropy
from reid.methods import Method, Recipe


class Small(Method):
    def __init__(self, settings, identities):
        super().__init__(settings, identities)
        self.network = nn.Conv2d(3, 8, 5, stride=4)
        self.classifier = nn.Linear(8, identities)

    def embed(self, images):
        return self.network(images).relu().mean((2, 3))

    def losses(self, images, labels):
        return {"identity": cross_entropy(self.classifier(self.embed(images)), labels)}
"""


def write_method(extra_source="", file="small.py"):
    """Write `SMALL_METHOD` followed by `extra_source`, whose indented lines extend its class. Returns `file`."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(SMALL_METHOD + extra_source)
    return file


def create_config(name, /, **overrides):
    """Resolve the built-in method or method file `name` with tiny settings."""
    code = MethodCode.find(name, Path())
    small = {"backbone": "test_resnet", "prompt_epochs": overrides.get("epochs", 2), **PARSER}
    supported = {key: value for key, value in small.items() if key in code.method.Settings.model_fields}
    values = {"dataset": "synthetic", "depth": "ground"} | RECIPE | supported | overrides
    return TrialConfig.resolve(code, values, Path())


def build_small_method(name, identity_count=4, **overrides):
    return create_config(name, **overrides).build_method(TrainingSetInfo(identity_count))


def create_trainer(config, dataset, device, checkpoint=None):
    """Precomputed view masks are replaced by a fixed one, since a trained parser's masks vary between processors."""
    trial = Trial(config, dataset)
    method, data = device.move_module(trial.build_method()), trial.build_training_set()
    if method.parser and not data.online_weather:
        data = replace(data, masks=[encode_png(Image.fromarray(STRIPED_MASK))] * len(dataset.index))
    return Trainer(method, data, config.data.seed, device, checkpoint)


def create_random_inputs(method, count, identical=False):
    shape = method.settings.image_shape
    images = torch.randn(1 if identical else count, 3, *shape)
    masks = torch.randint(6, (len(images), 1, *shape))
    return (torch.cat([images, masks], dim=1) if method.parser else images).expand(count, -1, -1, -1)


def run_train(method, *options, dataset="synthetic", **overrides):
    settings = format_set_options(DATA | RECIPE | overrides)
    return run_cli("train", "--dataset", dataset, "--method", method, "--json", *settings, *options)


def read_layout(name):
    """Return the keys, shapes and recorded outputs of a checkpoint of the authors' code."""
    return json.loads((REFERENCE / "layouts" / f"{name}.json").read_text())


def create_reference_tensor(key, shape):
    """Return the tensor that the recorded outputs were computed with."""
    values, suffix = 2 * np.random.default_rng(zlib.crc32(key.encode())).random(shape) - 1, key.rpartition(".")[2]
    if suffix == "num_batches_tracked":
        return torch.tensor(0)
    if len(shape) > 1:
        values = values * np.sqrt((4.5 if len(shape) == 4 else 3) / np.prod(shape[1:]))
    elif suffix == "p":
        values = 3 + values / 4
    elif suffix in ("weight", "running_var", "gamma"):
        values = 1 + values / 4
    else:
        values = values / 10
    return torch.tensor(values, dtype=torch.float32)
