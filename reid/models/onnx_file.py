"""Read and run ONNX models. `onnx` and `onnxruntime` are imported on first use."""

import os
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import BaseModel, ValidationError

from reid.data.codec import Resize
from reid.errors import UserError, get_first_line
from reid.utils.file_cache import cache_by_file_version

ONNX_SUFFIX = ".onnx"
MAX_MODEL_BYTES = 2**31 - 1  # The limit of a protobuf message.


class ExportMetadata(BaseModel):
    """How a model that reid exported resizes its input. Stored as JSON in the ONNX metadata under `KEY`."""

    KEY: ClassVar[str] = "reid"

    image_size: tuple[int, int]  # (height, width)
    resize: Resize


class TensorInfo(NamedTuple):
    name: str
    element_type: str  # Such as "tensor(float)".
    shape: tuple[int | None, ...]  # None for a dynamic dimension.


class OnnxSignature(NamedTuple):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    metadata: ExportMetadata | None  # None unless reid exported the model.


def is_onnx_file(file: Path) -> bool:
    return file.suffix.lower() == ONNX_SUFFIX


def read_onnx_file(file: Path) -> bytes:
    """Return the model in `file` as one serialized message, including weights that it keeps in external data files."""
    import onnx
    from google.protobuf.message import Error as ProtobufError

    if not file.is_file():
        raise UserError(f"The ONNX model {file} does not exist.")
    too_large = UserError(f"{file} is larger than 2 GB with its weights, which is the limit for an ONNX model.")
    if file.stat().st_size > MAX_MODEL_BYTES:
        raise too_large
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
        entries = [entry for tensor in model.graph.initializer for entry in tensor.external_data]
        if sum(int(entry.value) for entry in entries if entry.key == "length") > MAX_MODEL_BYTES:
            raise too_large
        onnx.load_external_data_for_model(model, str(file.absolute().parent))
        return model.SerializeToString(deterministic=True)
    except (ProtobufError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise UserError(f"{file} is not a complete ONNX model: {get_first_line(error)}") from None


@cache_by_file_version
def read_signature(file: Path) -> OnnxSignature:
    """Return the inputs, outputs and metadata of the model in `file`. Raises `UserError` if it cannot be run."""
    content = read_onnx_file(file)
    try:
        session = create_session(content)
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        raise UserError(f"onnxruntime cannot load {file}: {get_first_line(error)}") from None
    text = session.get_modelmeta().custom_metadata_map.get(ExportMetadata.KEY)
    try:
        metadata = ExportMetadata.model_validate_json(text) if text else None
    except ValidationError:
        raise UserError(f"{file} has invalid '{ExportMetadata.KEY}' metadata. Export the model again.") from None
    return OnnxSignature(
        [describe_tensor(tensor) for tensor in session.get_inputs()],
        [describe_tensor(tensor) for tensor in session.get_outputs()],
        metadata,
    )


def describe_tensor(tensor: Any) -> TensorInfo:
    """Convert an onnxruntime `NodeArg`, in which a dynamic dimension is a name, None or not positive."""
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in tensor.shape)
    return TensorInfo(tensor.name, tensor.type, shape)


def create_session(content: bytes, use_gpu: bool = False) -> Any:
    """Return an `InferenceSession` for the serialized model `content`, on a GPU if onnxruntime's build supports one."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # The default ignores a trial's share of the cores.
    options.log_severity_level = 4  # Errors are raised as exceptions, and need not be printed as well.
    providers: list[Any] = ["CPUExecutionProvider"]
    if use_gpu and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": 0}))
    return onnxruntime.InferenceSession(content, options, providers=providers)
