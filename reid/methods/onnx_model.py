"""A model that was trained elsewhere, wrapped as a method with no training stages."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor

from reid.data.batches import Preprocessing
from reid.data.codec import Resize
from reid.data.image_size import to_image_shape
from reid.errors import UserError, format_truncated_list, format_unknown_name, get_first_line
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.methods.stage import Stage
from reid.models.onnx_file import TensorInfo, create_session, describe_tensor, read_onnx_file, read_signature

ONNX_METHOD = "onnx"
USER_SETTINGS = ("image_size", "mean", "std", "pixel_range", "channels", "layout", "resize", "output")
INPUT_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
CHANNEL_AXES = {"nchw": 1, "nhwc": 3}


class OnnxModel(Method):
    """Runs the ONNX file that `pretrained` names. `resolve_onnx_settings` completes the settings from that file."""

    class Settings(Recipe):
        epochs: Literal[0] = 0
        # The model's input is (pixel - mean) / std, where pixels run from 0 to `pixel_range`.
        mean: tuple[float, float, float]
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
        pixel_range: Literal[1, 255] = 1
        channels: Literal["rgb", "bgr"] = "rgb"  # The order of the model's input, and of `mean` and `std`.
        layout: Literal["nchw", "nhwc"]
        resize: Resize = "bilinear"
        output: str

        @model_validator(mode="after")
        def _validate_units(self) -> Self:
            if max(*self.mean, *self.std) > self.pixel_range:
                raise ValueError(
                    f"mean and std exceed pixel_range={self.pixel_range}. If they are for pixels from 0 to 255, set "
                    "pixel_range: 255."
                )
            return self

    graph: Tensor

    def __init__(self, settings: Settings, identities: int) -> None:
        super().__init__(settings, identities)
        content = read_onnx_file(Path(settings.pretrained)) if isinstance(settings.pretrained, str) else b""
        # As a buffer, the serialized model is stored in a trial's weight file like any other method's weights.
        self.register_buffer("graph", torch.from_numpy(np.frombuffer(content, np.uint8).copy()))
        to_rgb = slice(None, None, -1 if settings.channels == "bgr" else 1)
        mean, std = (
            np.divide(values, settings.pixel_range)[to_rgb].tolist() for values in (settings.mean, settings.std)
        )
        self.preprocessing = Preprocessing(tuple(mean), tuple(std), settings.resize, settings.resize)

    def stages(self) -> list[Stage]:
        return []

    def embed(self, images: Tensor) -> Tensor:
        model_input = describe_tensor(self._session.get_inputs()[0])
        dtype = INPUT_DTYPES[model_input.element_type]
        pixels = images.float().flip(1) if self.settings.channels == "bgr" else images.float()
        pixels = pixels.round() if dtype is np.uint8 else pixels
        array: np.ndarray = (
            pixels.movedim(1, CHANNEL_AXES[self.settings.layout]).numpy(force=True).astype(dtype, order="C")
        )
        batch_size = model_input.shape[0] or len(array)
        outputs = []
        for start in range(0, len(array), batch_size):
            # A model with a fixed batch size gets its last batch padded with repeats of the last image.
            indices = np.minimum(np.arange(start, start + batch_size), len(array) - 1)
            outputs.append(self._run_batch(model_input.name, array[indices]))
        return torch.from_numpy(np.concatenate(outputs)[: len(array)]).to(images.device)

    @cached_property
    def _session(self) -> Any:
        return create_session(self.graph.numpy(force=True).tobytes(), use_gpu=self.graph.is_cuda)

    def _run_batch(self, input_name: str, batch: np.ndarray) -> np.ndarray:
        name = self.settings.output
        try:
            output = np.asarray(self._session.run([name], {input_name: batch})[0], np.float32)
        except Exception as error:  # onnxruntime's exceptions have no common base class.
            raise UserError(
                f"The ONNX model failed on an input of shape {batch.shape}: {get_first_line(error)}"
            ) from None
        if output.ndim < 2 or len(output) != len(batch) or sum(size > 1 for size in output.shape[1:]) != 1:
            raise UserError(
                f"The ONNX output '{name}' has shape {output.shape} for {len(batch)} images, but must be one vector "
                "per image. Export the pooled embedding."
            )
        return output.reshape(len(batch), -1)


def resolve_onnx_settings(file: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the user's `settings` for `OnnxModel` with what `file` declares.

    Raises `UserError` if a setting contradicts the file, or if neither gives one that a score depends on.
    """
    if unknown := [key for key in settings if key not in USER_SETTINGS]:
        raise UserError(f"{file}: " + format_unknown_name("ONNX model setting", unknown[0], USER_SETTINGS))
    inputs, outputs, metadata = read_signature(file)
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].element_type not in INPUT_DTYPES:
        description = format_truncated_list(f"{name} {kind} {list(shape)}" for name, kind, shape in inputs) or "none"
        raise UserError(
            f"{file} must have one input, a 4-dimensional batch of float or uint8 images, but has: {description}."
        )
    layout = _resolve_layout(file, inputs[0], settings.get("layout"))
    defaults = metadata.model_dump() if metadata else {}
    if INPUT_DTYPES[inputs[0].element_type] is np.uint8:
        if given := [key for key in ("mean", "std", "pixel_range") if key in settings]:
            raise UserError(f"{file} takes uint8 pixels and normalizes them itself. Remove {', '.join(given)}.")
        defaults |= {"mean": (0, 0, 0), "std": (1, 1, 1), "pixel_range": 255}
    elif not {"mean", "std"} <= settings.keys():
        raise UserError(
            f"{file} takes float images, and does not say how they were normalized in training. Set `mean` and `std`, "
            'such as ImageNet\'s: --set "mean=[0.485,0.456,0.406]" --set "std=[0.229,0.224,0.225]". For raw pixels '
            "from 0 to 255, set mean to [0,0,0], std to [1,1,1] and pixel_range to 255."
        )
    resolved = defaults | dict(settings) | {"layout": layout, "pretrained": str(file.absolute())}
    resolved["output"] = _resolve_output(file, outputs, settings.get("output"))

    declared_size = inputs[0].shape[2:] if layout == "nchw" else inputs[0].shape[1:3]
    if None in declared_size and "image_size" not in resolved:
        raise UserError(f"{file} does not fix its input size. Set image_size to the size that it was trained at.")
    size = to_image_shape(OnnxModel.Settings.parse({"image_size": declared_size} | resolved, str(file)).image_size)
    if any(declared not in (None, side) for declared, side in zip(declared_size, size, strict=True)):
        raise UserError(f"image_size is {list(size)}, but {file} takes {list(declared_size)}. Remove image_size.")
    return resolved | {"image_size": size}


def _resolve_layout(file: Path, model_input: TensorInfo, requested: Any) -> str:
    shape = model_input.shape
    layouts = [layout for layout, axis in CHANNEL_AXES.items() if shape[axis] == 3]
    layouts = layouts or [layout for layout, axis in CHANNEL_AXES.items() if shape[axis] is None]
    if not layouts:
        raise UserError(f"{file} must take images with 3 channels, but its input has shape {list(shape)}.")
    if requested in layouts:
        return str(requested)
    if requested is None and len(layouts) == 1:
        return layouts[0]
    raise UserError(f"{file} has an input of shape {list(shape)}. Set layout to {' or '.join(layouts)}.")


def _resolve_output(file: Path, outputs: list[TensorInfo], requested: Any) -> str:
    names = [output.name for output in outputs]
    if requested is None and len(names) > 1:
        raise UserError(f"{file} has the outputs {format_truncated_list(names)}. Set `output` to the embedding's name.")
    name = names[0] if requested is None else str(requested)
    if name not in names:
        raise UserError(f"{file}: " + format_unknown_name("output", name, names))
    return name
