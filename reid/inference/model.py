"""A trained model that embeds and searches images outside any dataset."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from reid.data.images import InvalidImageError, convert_to_upright_rgb, decode_image, encode_png, read_file
from reid.errors import UserError, format_truncated_list
from reid.evaluation.arrays import convert_to_array
from reid.evaluation.embedder import embed_images
from reid.evaluation.scoring import validate_finite
from reid.inference.search import Matches, find_nearest, get_block_row_count
from reid.methods.onnx_model import OnnxModel
from reid.models.distance import prepare_cosine_distance
from reid.preprocessing.view_masks import predict_masks
from reid.runtime.device import Device
from reid.storage.hashing import compute_fingerprint
from reid.trial.model_file import StoredModel
from reid.utils.logging import get_logger, track_progress

logger = get_logger(__name__)

IMAGES_PER_CHUNK = 4096

type AnyImage = str | PathLike[str] | Image.Image


class Model:
    """Runs `stored` on `device`."""

    def __init__(self, stored: StoredModel, device: Device) -> None:
        self.stored, self.device = stored, device
        self.method = device.move_module(stored.method).eval()
        self._has_warned_of_missing_cameras = False

    @cached_property
    def fingerprint(self) -> str:
        """Embeddings are comparable only if their models have the same fingerprint."""
        tensors = sorted(self.method.state_dict().items())
        checksums = [zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy()) for _, tensor in tensors]
        content = [checksums, self.method.settings.image_size, self.stored.record and self.stored.record.id]
        if self.stored.edited_code:
            content.append(self.stored.edited_code)
        if isinstance(self.method, OnnxModel):
            content.append(self.method.settings.model_dump(mode="json", exclude={"pretrained"}))
        return compute_fingerprint(*content)

    @cached_property
    def embedding_shape(self) -> tuple[int, ...]:
        """The shape of one image's embedding."""
        return self.embed_without_cameras([Image.new("RGB", (8, 8))]).shape[1:]

    def normalize_embeddings(self, embeddings: Tensor) -> Tensor:
        """Scale `embeddings` (B, ...) to unit length if the method's distance is the cosine."""
        return F.normalize(embeddings) if self.method.distance is prepare_cosine_distance else embeddings

    def embed(self, images: Iterable[AnyImage], cameras: Iterable[str | int] | None = None) -> np.ndarray:
        """Return one float32 embedding for each of `images`, which are file paths or Pillow images.

        `cameras` names each image's camera as the training dataset does, for a method that embeds cameras.
        """
        image_types = (str, PathLike, Image.Image)
        images = [] if isinstance(images, image_types) else list(images)
        if not images or not all(isinstance(image, image_types) for image in images):
            raise UserError("embed takes a list of one or more file paths or Pillow images.")
        camera_names = None if cameras is None else [str(camera) for camera in cameras]
        if camera_names is not None and len(camera_names) != len(images):
            raise UserError(f"cameras has {len(camera_names):,} entries, but there are {len(images):,} images.")
        return np.concatenate(list(self.embed_in_chunks(images, camera_names)))

    def embed_without_cameras(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Embed a few `images` with every camera unknown, as an export does, without a warning."""
        return self._embed_source(_EncodedImages(images), None).cpu().numpy()

    def embed_in_chunks(self, images: Sequence[AnyImage], cameras: Sequence[str] | None = None) -> Iterator[np.ndarray]:
        """Yield the embeddings of `images` in consecutive chunks of at most `IMAGES_PER_CHUNK` rows."""
        camera_labels = self._encode_cameras(cameras)
        with track_progress("Images", len(images)) as advance:
            for start in range(0, len(images), IMAGES_PER_CHUNK):
                chunk = slice(start, start + IMAGES_PER_CHUNK)
                source = _EncodedImages(images[chunk])
                try:
                    embeddings = self._embed_source(source, None if camera_labels is None else camera_labels[chunk])
                except InvalidImageError:
                    raise source.find_first_error() from None
                validate_finite(embeddings, "image")
                yield embeddings.cpu().numpy()
                advance(len(source))

    def search(
        self, queries: ArrayLike, gallery: ArrayLike, top: int = 5, max_distance: float | None = None
    ) -> Matches:
        """Find each query's nearest gallery embeddings, by the method's own distance.

        Args:
            queries: Rows from `embed`.
            gallery: Rows from `embed`. They are read in blocks, so this may be a memory-mapped array.
            top: The number of matches for each query.
            max_distance: Matches at this distance or beyond get position -1. See `reid.calibrate`.
        """
        if top < 1:
            raise UserError(f"top must be at least 1, but is {top}.")
        queries, gallery = self._convert_embeddings(queries, "queries"), self._convert_embeddings(gallery, "gallery")
        row_count = get_block_row_count(gallery[0].size)
        blocks = (gallery[start : start + row_count] for start in range(0, len(gallery), row_count))
        matches = find_nearest(queries, blocks, len(gallery), self.method.distance, top, self.device)
        return matches if max_distance is None else matches.reject(matches.distances >= max_distance)

    def export(self, file: str | PathLike[str]) -> None:
        """Write the model to `file` as ONNX, checked against PyTorch, with a model card beside it."""
        from reid.inference.export import export_onnx

        export_onnx(self, Path(file))

    def _encode_cameras(self, cameras: Sequence[str] | None) -> np.ndarray | None:
        training_set = self.method.training_set
        if not self.method.embeds_cameras:
            return None
        if cameras is None:
            if not self._has_warned_of_missing_cameras:
                logger.warning("This model embeds cameras, but none were given, so every camera counts as unknown.")
            self._has_warned_of_missing_cameras = True
            return None
        if unknown := sorted(set(cameras) - set(training_set.cameras)):
            logger.warning(f"Cameras that were not in training count as unknown: {format_truncated_list(unknown)}.")
        return training_set.encode_cameras(training_set.dataset, cameras)

    def _embed_source(self, source: "_EncodedImages", cameras: np.ndarray | None) -> Tensor:
        method, rows = self.method, np.arange(len(source))
        masks = predict_masks(method.parser, source, len(source), self.device) if method.parser else None
        return self.normalize_embeddings(embed_images(method, source, rows, self.device, masks, cameras))

    def _convert_embeddings(self, embeddings: ArrayLike, name: str) -> np.ndarray:
        array = convert_to_array(embeddings)
        if array.shape[1:] != self.embedding_shape or not len(array):
            raise UserError(
                f"{name} must be rows from `embed`, each of shape {self.embedding_shape}, but has shape {array.shape}."
            )
        return array


class _EncodedImages:
    """An `ImageSource` over file paths and Pillow images."""

    def __init__(self, images: Sequence[AnyImage]) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> bytes:
        image = self._images[index]
        if not isinstance(image, Image.Image):
            return read_file(str(image))
        return encode_png(convert_to_upright_rgb(image))

    def find_first_error(self) -> UserError:
        """Decode the images one at a time, to name the one that made a batch fail."""
        for index, image in enumerate(self._images):
            try:
                decode_image(self[index])
            except InvalidImageError as error:
                return UserError(f"{image} is {error}.")
        return UserError("An image file changed while it was being read. Run the command again.")
