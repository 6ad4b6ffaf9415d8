"""Export a model to ONNX, with its preprocessing in the graph."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from reid.data.batches import Normalizer
from reid.errors import UserError, get_first_line
from reid.inference.model import Model
from reid.inference.model_card import format_model_card
from reid.ingest.synthetic.render import render_vehicle
from reid.ingest.synthetic.vehicles import build_vehicle
from reid.methods.onnx_model import OnnxModel
from reid.models.onnx_file import ExportMetadata, create_session
from reid.runtime.device import Device
from reid.storage.paths import StoragePath

# Both are relative to an embedding's length. reid resizes uint8 pixels, so it rounds where the graph does not.
RUNTIME_TOLERANCE = 1e-3
RESIZE_TOLERANCE = 5e-2


class _ExportedNetwork(nn.Module):
    """Maps uint8 RGB images (B, H, W, 3) of any size to embeddings."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.method, self._normalize_embeddings = model.method, model.normalize_embeddings
        self._normalize = Normalizer(model.method.preprocessing, model.device)

    def forward(self, images: Tensor) -> Tensor:
        shape, mode = self.method.settings.image_shape, self.method.preprocessing.test_resize
        resized = F.interpolate(images.permute(0, 3, 1, 2).float(), shape, mode=mode, antialias=True)
        inputs = self._normalize(resized.round().clamp(0, 255).permute(0, 2, 3, 1))
        return self._normalize_embeddings(self.method.compute_embeddings(inputs).float())


def export_onnx(original: Model, file: Path) -> float:
    """Write `original` to `file`, and its model card to `get_card_path(file)`, if onnxruntime agrees with PyTorch.

    Returns the largest difference between their embeddings, relative to an embedding's length.
    """
    if file.suffix != ".onnx":
        raise UserError(f"Cannot export to '{file}': the file name must end with .onnx.")
    if isinstance(original.method, OnnxModel):
        raise UserError("This model is already in ONNX format, so there is nothing to export.")
    model = Model(original.stored.copy(), Device.select("cpu"))
    if len(model.embedding_shape) > 1:
        raise UserError(
            f"This model embeds an image as {model.embedding_shape[0]} vectors with a custom distance, but an export "
            "has one vector per image. Use `reid embed` and `reid search` instead."
        )
    content = _serialize_onnx(model)

    rng = np.random.default_rng(0)
    height, width = model.method.settings.image_shape
    images = [render_vehicle(build_vehicle(rng), rng)[0] for _ in range(3)]
    session = create_session(content)
    error = _validate_outputs(session, model, [image.resize((width, height)) for image in images], RUNTIME_TOLERANCE)
    for size in ((2 * width + 9, height + 20), (width // 2 + 3, height - 5)):
        _validate_outputs(session, model, [images[0].resize(size)], RESIZE_TOLERANCE)

    card = format_model_card(model.stored, file.name, model.embedding_shape[0], error)
    StoragePath.from_uri(file).write_bytes(content)
    StoragePath.from_uri(get_card_path(file)).write_bytes(card.encode())
    return error


def get_card_path(file: Path) -> Path:
    return file.with_suffix(".card.md")


def _serialize_onnx(model: Model) -> bytes:
    dynamic_axes = {axis: torch.export.Dim(name) for axis, name in enumerate(("batch", "height", "width"))}
    example = torch.zeros(2, 75, 91, 3, dtype=torch.uint8)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["embeddings"]}
    network: nn.Module = _ExportedNetwork(model).eval()
    network = network.to(memory_format=torch.contiguous_format)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(network, (example,), dynamic_shapes=(dynamic_axes,), verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise UserError(f"PyTorch cannot export this network to ONNX: {cause}") from None
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with local paths.
    metadata = ExportMetadata(
        image_size=model.method.settings.image_shape, resize=model.method.preprocessing.test_resize
    )
    program.model.metadata_props[ExportMetadata.KEY] = metadata.model_dump_json()
    return program.model_proto.SerializeToString()


def _validate_outputs(session: Any, model: Model, images: list[Image.Image], tolerance: float) -> float:
    """Return the largest relative difference between `session` and `model`, which must be below `tolerance`."""
    (actual,) = session.run(None, {"images": np.stack([np.asarray(image) for image in images])})
    expected = model.embed_without_cameras(images)
    error = float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-30)).max())
    if not error < tolerance:
        raise UserError(
            f"onnxruntime's embeddings differ from PyTorch's by {error:.2g}, above the tolerance of {tolerance:g}. "
            "Nothing was written."
        )
    return error
