"""The built-in dataset, which is generated on first use."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reid.data.dataset import SYNTHETIC, Dataset, DatasetNotFoundError, read_attributes
from reid.data.images import encode_jpeg, encode_png
from reid.data.manifest import DatasetManifest, ImageAnnotation, SplitManifest
from reid.ingest.attributes import build_attribute_table
from reid.ingest.importer import import_dataset
from reid.ingest.scan import ScannedImage
from reid.ingest.synthetic.render import render_vehicle, sample_scene
from reid.ingest.synthetic.vehicles import build_vehicle, sample_model
from reid.storage.workspace import Workspace
from reid.utils.concurrency import map_in_processes
from reid.utils.logging import track_progress

ATTRIBUTE_NAMES = ("altitude", "time_of_day", "model")


class SyntheticSize(NamedTuple):
    train_identities: int = 200
    test_identities: int = 100
    images: int = 8  # Per identity.

    @property
    def name(self) -> str:
        """The name under which the dataset of this size is stored."""
        return "-".join(map(str, (SYNTHETIC, *self)))


class SyntheticDataset(Dataset):
    @cached_property
    def attributes(self) -> pa.Table:
        """The stored attributes. The file is optional in format 1, and its values follow from the image names."""
        if (stored := read_attributes(self.directory)).num_columns:
            return stored
        labels = self.index.select(["name", "identity"]).to_pydict().values()
        return build_attribute_table(ATTRIBUTE_NAMES, list(map(_sample_attributes, *labels)))


def open_dataset(workspace: Workspace, name: str) -> Dataset:
    """Open the imported dataset `name`, or the built-in one at its default size."""
    return open_synthetic(workspace, SyntheticSize()) if name == SYNTHETIC else Dataset.open(workspace, name)


def open_synthetic(workspace: Workspace, size: SyntheticSize, generate: bool = True) -> Dataset:
    """Open the built-in dataset of `size`. If it is missing and `generate` is false, raise `DatasetNotFoundError`."""
    try:
        return SyntheticDataset.open(workspace, size.name)
    except DatasetNotFoundError:
        if not generate:
            raise
    train = _build_annotations("train", size.train_identities, size.images)
    test = _build_annotations("test", size.test_identities, size.images)
    manifest = DatasetManifest(Path(), train, {"test": SplitManifest(pool=test)}, attribute_names=ATTRIBUTE_NAMES)
    return import_dataset(workspace, size.name, manifest, SYNTHETIC, scanner=_render_images)


def _build_annotations(split: str, identity_count: int, image_count: int) -> list[ImageAnnotation]:
    labels = (
        (f"{split}/{identity_index}/{image_index}", f"{split}-{identity_index}")
        for identity_index in range(identity_count)
        for image_index in range(image_count)
    )
    return [ImageAnnotation(*label, attributes=_sample_attributes(*label)) for label in labels]


def _create_rng(seed: str) -> np.random.Generator:
    """Vehicles and images are seeded by their names alone, so a larger dataset contains every smaller one."""
    return np.random.default_rng(list(seed.encode()))


def _sample_attributes(name: str, identity: str) -> tuple[str, ...]:
    scene = sample_scene(_create_rng(name))
    return f"{scene.altitude:.1f}", "night" if scene.is_night else "day", sample_model(_create_rng(identity))


def _render_images(_root: Path, annotations: Sequence[ImageAnnotation]) -> Iterator[ScannedImage]:
    with track_progress("Rendering synthetic vehicles", len(annotations)) as advance:
        for images in map_in_processes(_render_batch, list(batched(annotations, 64))):
            advance(len(images))
            yield from images


def _render_batch(annotations: Sequence[ImageAnnotation]) -> list[ScannedImage]:
    images = []
    for annotation in annotations:
        image, mask = render_vehicle(build_vehicle(_create_rng(annotation.identity)), _create_rng(annotation.name))
        images.append(ScannedImage.from_image(encode_jpeg(image, quality=90), image, encode_png(mask)))
    return images
