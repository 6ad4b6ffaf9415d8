"""The generated data and the sizes that all benchmarks share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reid.data.dataset import Dataset
from reid.data.images import encode_jpeg
from reid.data.manifest import DatasetManifest, ImageAnnotation
from reid.errors import UserError
from reid.ingest.importer import import_dataset
from reid.ingest.readers.list_files import VRU
from reid.ingest.synthetic.render import render_vehicle
from reid.ingest.synthetic.vehicles import build_vehicle
from reid.methods import Method, TrainingSetInfo
from reid.methods.build import build_method
from reid.methods.registry import MethodCode
from reid.runtime.device import Device
from reid.storage.workspace import Workspace

CROP_SIDES = (120, 320)  # Similar to VeRi-776, whose mean crop is 244 x 215.
SMALL_RECIPE = {"image_size": 64, "batch_identities": 8, "batch_instances": 4}
SMALL_PARSER = {"parser_width": 4, "parser_size": 32}


@dataclass
class BenchmarkFixture:
    """The inputs of every benchmark.

    Attributes:
        directory: A temporary directory for image files and a workspace.
        full: Use the published sizes, and a classifier for VRU's identities.
        settings: Overrides of every method's recipe.
        existing_dataset: Use this dataset and its identity count instead of generated ones.
    """

    directory: Path
    device: Device
    full: bool
    settings: Mapping[str, Any] = field(default_factory=dict)
    existing_dataset: Dataset | None = None

    @property
    def steps_per_run(self) -> int:
        """On a GPU, this is well above the number of batches that are decoded ahead."""
        return 40 if self.device.is_gpu else 2

    @cached_property
    def dataset(self) -> Dataset:
        if self.existing_dataset:
            return self.existing_dataset
        rng, annotations = np.random.default_rng(0), []
        for identity in range(128 if self.full else 32):
            vehicle = build_vehicle(rng)
            for index in range(8):
                width, height = rng.integers(*CROP_SIDES, 2).tolist()
                image = render_vehicle(vehicle, rng)[0].resize((width, height), Image.Resampling.BICUBIC)
                annotations.append(ImageAnnotation(f"{identity}-{index}.jpg", str(identity)))
                (self.directory / annotations[-1].name).write_bytes(encode_jpeg(image, quality=90))
        workspace = Workspace.from_uri(self.directory / "workspace")
        return import_dataset(workspace, "bench", DatasetManifest(self.directory, annotations), "csv")

    @cached_property
    def training_files(self) -> list[Path]:
        """A file for each training image, which is how the reference pipeline reads them."""
        images, rows = self.dataset.open_images(), self.dataset.train_rows
        for row in rows:
            (self.directory / f"row-{row}").write_bytes(images[row])
        return [self.directory / f"row-{row}" for row in rows]

    def build_method(self, code: MethodCode) -> Method:
        """Build `code` on the CPU, with random weights."""
        small = SMALL_RECIPE | (SMALL_PARSER if "parser" in code.method.Settings.model_fields else {})
        recipe = code.parse_recipe({**({} if self.full else small), "pretrained": False, **self.settings})
        identity_count = self.dataset.record.train_counts.identities
        if recipe.batch_identities > identity_count:
            raise UserError(
                f"batch_identities is {recipe.batch_identities}, but the benchmark has {identity_count} identities."
            )
        if self.full and not self.existing_dataset:
            identity_count = VRU["train"].identities
        return build_method(code.method, recipe, TrainingSetInfo(identity_count, len(self.dataset.train_rows)))
