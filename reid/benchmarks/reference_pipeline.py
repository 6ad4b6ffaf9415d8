"""Our reconstruction of how the authors' code runs, on the same networks and data as ours.

It reads image files through a DataLoader with per-image transforms, runs eager NCHW layers with an unfused optimizer,
and reads the loss back on every step.
"""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from reid.benchmarks.timing import Workload
from reid.data.augment import MAX_SHIFT_FRACTION
from reid.data.sampling import TrainingLabels
from reid.methods import Method, Stage, TrainingBatch
from reid.methods.msinet import MsiNet
from reid.models import clip
from reid.models.ibn import InstanceBatchNorm
from reid.runtime.device import Device
from reid.utils.concurrency import get_core_count

PADDED_TOKENS = 77


class _ImageFileDataset(Dataset[tuple[Tensor, int]]):
    def __init__(self, method: Method, files: Sequence[Path], identities: Sequence[int], training: bool) -> None:
        size, augmentation, preprocessing = method.settings.image_size, method.augmentation, method.preprocessing
        shape = (size, size) if isinstance(size, int) else size
        fill = "random" if augmentation.erase_fill == "noise" else augmentation.erase_fill
        resize = transforms.Resize(shape, transforms.InterpolationMode(preprocessing.train_resize))
        normalize = [transforms.ToTensor(), transforms.Normalize(preprocessing.mean, preprocessing.std)]
        augmented = [
            transforms.RandomApply([transforms.AutoAugment()], augmentation.auto_augment),
            resize,
            transforms.RandomHorizontalFlip(augmentation.flip),
            transforms.RandomCrop(shape, padding=round(MAX_SHIFT_FRACTION * max(shape))),
            *normalize,
            transforms.RandomErasing(augmentation.erase, augmentation.erase_area, value=fill),
        ]
        self._files, self._identities = files, identities
        self._transform = transforms.Compose(augmented if training else [resize, *normalize])
        # The cost of a step does not depend on a mask's values, so all images share one.
        self._mask = torch.randint(6, (1, *shape)) if method.parser else None

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._transform(Image.open(self._files[index]).convert("RGB"))
        return image if self._mask is None else torch.cat([image, self._mask]), self._identities[index]


def _create_loader(images: _ImageFileDataset, worker_count: int, device: Device, **batching: Any) -> DataLoader[Any]:
    # Workers are forked, as under the authors' Python version. Spawning would charge each one seconds of imports.
    return DataLoader(
        images,
        num_workers=min(worker_count, get_core_count()),
        pin_memory=device.is_gpu,
        multiprocessing_context="fork",
        persistent_workers=True,
        **batching,
    )


@contextmanager
def allow_tf32_convolutions() -> Iterator[None]:
    """Restore PyTorch's default, which the authors' code keeps and `Device.select` turns off."""
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous


def build_embedding_workload(method: Method, files: Sequence[Path], device: Device) -> Workload:
    """The loader's workers persist between runs, because their start-up is negligible over a real test split."""
    loader = _create_loader(_ImageFileDataset(method, files, range(len(files)), False), 8, device, batch_size=64)

    def embed_files() -> int:
        with torch.no_grad(), allow_tf32_convolutions():
            return sum(len(method.embed(images.to(device.target)).cpu()) for images, _ in loader)

    return embed_files


def copy_with_reference_layers(method: Method) -> Method:
    """Return a copy that gives the same results with the authors' layers, which do work that ours skip."""
    copied = copy.deepcopy(method)
    for module in copied.modules():
        if isinstance(module, InstanceBatchNorm):
            vars(module)["forward"] = partial(_split_and_normalize, module)
        elif isinstance(module, clip.AttentionPool):
            vars(module)["forward"] = partial(_attend_from_every_position, module)
        elif isinstance(module, clip.VisionTower):
            vars(module)["compute_class_token"] = lambda block, tokens: block(tokens)[:, 0]
    return copied


def copy_with_padded_prompts(method: Method) -> Method:
    """Return a copy of CLIP-ReID whose text tower processes all 77 tokens."""
    padded: Any = copy.deepcopy(method)
    for name in ("suffix", "positional_embedding"):
        longer = F.pad(getattr(padded.text, name), (0, 0, 0, PADDED_TOKENS - clip.TOKENS))
        setattr(padded.text, name, nn.Parameter(longer, requires_grad=False))
    return padded


def _split_and_normalize(norm: InstanceBatchNorm, maps: Tensor) -> Tensor:
    first, second = maps.chunk(2, dim=1)
    return torch.cat([norm.IN(first.contiguous()), norm.BN(second.contiguous())], dim=1)


def _attend_from_every_position(pool: clip.AttentionPool, maps: Tensor) -> Tensor:
    tokens = pool.build_tokens(maps)
    projections = (project(tokens) for project in (pool.q_proj, pool.k_proj, pool.v_proj))
    query, key, value = (tensor.unflatten(2, (-1, clip.HEAD_WIDTH)).transpose(1, 2) for tensor in projections)
    return pool.c_proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))[:, 0]


def run_training_steps(
    method: Method, stage: Stage, files: Sequence[Path], labels: TrainingLabels, device: Device
) -> Iterator[int]:
    """Train endlessly on `files`. MSINet's authors use float32 and 4 workers, and the others float16 and 8."""
    uses_float16, worker_count = (False, 4) if isinstance(method, MsiNet) else (True, 8)
    rng = np.random.default_rng(0)
    batches = chain.from_iterable(stage.sampler(labels, rng) for _ in count())
    images = _ImageFileDataset(method, files, labels.identities.tolist(), training=True)
    loader = _create_loader(images, worker_count, device, batch_sampler=(batch.tolist() for batch in batches))
    return run_optimizer_steps(stage, loader, device, uses_float16)


def run_optimizer_steps(
    stage: Stage, loader: Iterable[tuple[Tensor, Tensor]], device: Device, uses_float16: bool
) -> Iterator[int]:
    """Take one step each time that the iterator advances, and yield the step's image count."""
    fused = stage.optimizer()
    keys = inspect.signature(type(fused)).parameters.keys() - {"fused"}
    optimizer = type(fused)([{key: group[key] for key in group.keys() & keys} for group in fused.param_groups])  # type: ignore[call-arg]
    uses_float16 = uses_float16 and device.is_gpu
    scaler = torch.amp.GradScaler(device.target.type, enabled=uses_float16)
    for images, identities in loader:
        optimizer.zero_grad()
        images, identities = images.to(device.target), identities.to(device.target)
        zeros = torch.zeros_like(identities)
        with allow_tf32_convolutions():
            with torch.autocast(device.target.type, torch.float16, enabled=uses_float16):
                losses = stage.compute_losses(TrainingBatch(images, identities, zeros, zeros, zeros, {}))
            loss = torch.stack(list(losses.values())).sum()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        yield len(images)
