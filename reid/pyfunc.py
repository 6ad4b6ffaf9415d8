"""The loader module of the models in MLflow, which `mlflow.pyfunc.load_model` imports."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reid.api import load_model
from reid.inference.model import Model


class EmbeddingModel:
    def __init__(self, model: Model) -> None:
        self._model = model

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> np.ndarray:
        """Return one embedding per image, as `Model.embed` does.

        Args:
            model_input: A list, an array or a one-column data frame of images. Each is a file path, encoded bytes,
                a Pillow image or a uint8 array of shape (H, W, 3).
            params: Unused.
        """
        if hasattr(model_input, "columns"):
            model_input = model_input.squeeze(axis="columns")
        if isinstance(model_input, str | bytes):
            model_input = [model_input]
        return self._model.embed([_convert_image(image) for image in model_input])


def _convert_image(image: Any) -> Any:
    if isinstance(image, bytes):
        return Image.open(io.BytesIO(image))
    return Image.fromarray(image) if isinstance(image, np.ndarray) and image.dtype == np.uint8 else image


def _load_pyfunc(path: str, config: Mapping[str, str]) -> EmbeddingModel:
    """Load the model in the directory `path`. `config` is that of its MLmodel file, after any `model_config`."""
    method = Path(path, config["method"]) if "method" in config else None
    source = Path(path, config["weights"]) if "weights" in config else config["trial"]
    return EmbeddingModel(load_model(source, config.get("workspace"), method=method, device=config["device"]))
