"""Checkpoints, which hold all the state that training needs to resume after an epoch."""

import json
import re
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid.models.weights import copy_to_host, extract_prefix
from reid.storage.paths import StoragePath
from reid.storage.records import Record
from reid.training.history import EpochMetrics
from reid.training.optimizer_state import flatten_optimizer_state, restore_optimizer_state
from reid.utils.logging import get_logger

logger = get_logger(__name__)

RETAINED_CHECKPOINTS = 2  # The second newest is the fallback if the newest is damaged.
FILE_NAME_PATTERN = re.compile(r"epoch-(\d+)-([0-9a-f]{8})\.safetensors")


class CheckpointRecord(Record):
    """The non-tensor part of a checkpoint, stored as UTF-8 bytes in the tensor `progress`."""

    history: list[EpochMetrics]
    scaler: dict[str, Any]
    optimizer: str = "null"  # Nested JSON text, since pydantic would write an infinite hyperparameter as null.


@dataclass(frozen=True)
class Checkpoint:
    """A snapshot of the network, the optimizer and the gradient scaler, in host memory."""

    history: list[EpochMetrics]
    scaler: dict[str, Any]
    tensors: dict[str, Tensor]
    optimizer: dict[str, Any] | None = None

    @classmethod
    def capture(
        cls, history: list[EpochMetrics], network: nn.Module, optimizer: Optimizer, scaler: torch.amp.GradScaler
    ) -> Self:
        """Copy the current state. `history` has one entry for each completed epoch."""
        optimizer_tree, tensors = flatten_optimizer_state(optimizer)
        tensors |= {f"model.{key}": value for key, value in network.state_dict().items()}
        return cls(list(history), scaler.state_dict(), copy_to_host(tensors), optimizer_tree)

    def restore_network(self, network: nn.Module) -> None:
        network.load_state_dict(extract_prefix(self.tensors, "model."))

    def restore_optimizer(self, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        """Restore `optimizer`'s state and parameter groups, except for `lr`, and `scaler`."""
        restore_optimizer_state(optimizer, self.optimizer, self.tensors)
        if self.scaler:
            scaler.load_state_dict(self.scaler)

    def to_bytes(self) -> bytes:
        record = CheckpointRecord(history=self.history, scaler=self.scaler, optimizer=json.dumps(self.optimizer))
        progress = torch.frombuffer(bytearray(record.model_dump_json().encode()), dtype=torch.uint8)
        return safetensors.torch.save(self.tensors | {"progress": progress})

    @classmethod
    def from_bytes(cls, content: bytes, file: StoragePath) -> Self:
        """Parse `content`. `file` is only used in error messages."""
        tensors = safetensors.torch.load(content)
        record = CheckpointRecord.from_json(tensors.pop("progress").numpy().tobytes(), file)
        return cls(record.history, record.scaler, tensors, json.loads(record.optimizer))


class CheckpointManager:
    """Saves, finds and deletes the checkpoints of one trial, across all of its attempts.

    Args:
        list_attempts: Returns the directories of the trial's attempts.
        output_directory: Directory of the current attempt. Required by `save`.
        on_saved: Called from the writer thread with the checkpoint's history, once its file is complete.
    """

    def __init__(
        self,
        list_attempts: Callable[[], Iterable[StoragePath]],
        output_directory: StoragePath | None = None,
        on_saved: Callable[[list[EpochMetrics]], None] | None = None,
    ) -> None:
        self._list_attempts, self._output_directory, self._on_saved = list_attempts, output_directory, on_saved
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def list_files(self) -> list[tuple[int, StoragePath]]:
        """Return `(epoch count, file)` for every checkpoint of every attempt, newest first."""
        return _list_checkpoint_files(self._list_attempts())

    def load_latest(self, max_epoch: int) -> Checkpoint | None:
        """Return the newest intact checkpoint with at most `max_epoch` epochs, or None."""
        for epoch, file in self.list_files():
            if epoch > max_epoch:
                continue
            try:
                content = file.read_bytes()
            except FileNotFoundError:  # A concurrent attempt deleted it.
                continue
            if file.name == _format_file_name(epoch, content):
                return Checkpoint.from_bytes(content, file)
            logger.warning(f"{file} is damaged. Continuing from the checkpoint before it.")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` in the background. If that fails, the next `save` or `wait` raises the error."""
        if self._output_directory is None:
            raise ValueError("CheckpointManager.save requires an output_directory.")
        self.wait()
        self._pending_write = self._executor.submit(self._write_file, checkpoint, self._output_directory)

    def wait(self) -> None:
        """Block until the pending write, if any, has finished."""
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def delete_all(self) -> None:
        """Delete the checkpoints of every attempt."""
        self.wait()
        for _, file in self.list_files():
            file.delete()

    def _write_file(self, checkpoint: Checkpoint, directory: StoragePath) -> None:
        content = checkpoint.to_bytes()
        (directory / _format_file_name(len(checkpoint.history), content)).write_bytes(content)
        self._delete_superseded_files(directory)
        if self._on_saved:
            self._on_saved(checkpoint.history)

    def _delete_superseded_files(self, directory: StoragePath) -> None:
        """Once `directory` has `RETAINED_CHECKPOINTS` checkpoints, delete the older ones of every attempt."""
        own_files = _list_checkpoint_files([directory])
        if len(own_files) < RETAINED_CHECKPOINTS:
            return
        oldest_retained_epoch = own_files[RETAINED_CHECKPOINTS - 1][0]
        for epoch, file in self.list_files():
            if epoch < oldest_retained_epoch:
                file.delete()


def _list_checkpoint_files(directories: Iterable[StoragePath]) -> list[tuple[int, StoragePath]]:
    files = [file for directory in directories for file in directory.list_directory()]
    checkpoints = [(int(match[1]), file) for file in files if (match := FILE_NAME_PATTERN.fullmatch(file.name))]
    return sorted(checkpoints, key=lambda checkpoint: -checkpoint[0])


def _format_file_name(epoch: int, content: bytes) -> str:
    return f"epoch-{epoch:04}-{zlib.crc32(content):08x}.safetensors"
