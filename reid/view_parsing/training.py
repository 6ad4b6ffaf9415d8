"""Train a view parser, and evaluate it on held-out identities."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid.data.augment import mirror_view_masks
from reid.data.codec import resize_images
from reid.data.masks import MIN_VIEW_FRACTION, VIEWS, resize_masks
from reid.errors import UserError
from reid.models.view_parser import ParserSettings, ViewParser
from reid.runtime.device import Device
from reid.utils.logging import track_progress
from reid.view_parsing.labels import IGNORE_INDEX, LabeledImage

VERSION = 1  # Increment when the same labels and settings would produce different weights.
TRAIN_BATCH_SIZE, EVAL_BATCH_SIZE = 8, 32
LR_DECAY_START = 40 / 64  # After this fraction of the steps, the learning rate is divided by 10.

LossName = Literal["cross-entropy", "mse"]


class ParserScores(NamedTuple):
    """Segmentation metrics in percent. The fields are stored by position."""

    mean_iou: float  # Averaged over the five views.
    view_accuracy: float  # The percentage of (image, view) pairs whose visibility is predicted correctly.
    images: int


def _load_tensors(examples: Sequence[LabeledImage], size: int) -> tuple[Tensor, Tensor]:
    """Return uint8 pixels (N, size, size, 3) and masks (N, size, size)."""
    pixels, masks = np.empty((len(examples), size, size, 3), np.uint8), np.empty((len(examples), size, size), np.uint8)
    with track_progress("Reading labeled images", len(examples)) as advance:
        for index, example in enumerate(examples):
            image, mask = example.load()
            pixels[index], masks[index] = resize_images([image], size, "bilinear")[0], resize_masks([mask], size)[0]
            advance(1)
    return torch.from_numpy(pixels), torch.from_numpy(masks)


def train_parser(
    examples: Sequence[LabeledImage],
    settings: ParserSettings,
    device: Device,
    loss_name: LossName = "cross-entropy",
    seed: int = 0,
) -> ViewParser:
    """Train a parser on `examples` with Adam, mirroring every second batch, and return it frozen."""
    pixels, masks = map(device.copy_to_device, _load_tensors(examples, settings.parser_size))
    torch.manual_seed(seed)
    parser = device.move_module(ViewParser(settings.parser_width, settings.parser_size))
    optimizer = torch.optim.Adam(parser.parameters(), settings.parser_lr, fused=True)
    scaler = device.create_grad_scaler()
    batches = [
        indices
        for _ in range(settings.parser_epochs)
        for indices in torch.randperm(len(pixels)).split(TRAIN_BATCH_SIZE)
    ]
    with track_progress("Training the view parser", len(batches)) as advance:
        for step, indices in enumerate(map(device.copy_to_device, batches)):
            optimizer.param_groups[0]["lr"] = settings.parser_lr * (1 if step < LR_DECAY_START * len(batches) else 0.1)
            images, targets = pixels[indices], masks[indices]
            if step % 2:
                images, targets = images.flip(2), mirror_view_masks(targets.flip(2))
            with device.autocast(training=True):
                logits = parser(images)
            scaler.scale(_compute_loss(logits.float(), targets.long(), loss_name)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            advance(1)
    if not all(parameter.isfinite().all() for parameter in parser.parameters()):
        raise UserError(f"The view parser's training diverged at learning rate {settings.parser_lr}. Lower it.")
    return parser.freeze()


def _compute_loss(logits: Tensor, targets: Tensor, loss_name: LossName) -> Tensor:
    if loss_name == "cross-entropy":
        return F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX)
    one_hot = targets[:, None] == torch.arange(logits.shape[1], device=targets.device)[:, None, None]
    return ((logits.relu() - one_hot.float()).square() * (targets != IGNORE_INDEX)[:, None]).mean()


def score_parser(parser: ViewParser, examples: Sequence[LabeledImage], device: Device) -> ParserScores:
    """Compare the predictions of `parser` with the masks of `examples`, at the parser's input size."""
    pixels, targets = _load_tensors(examples, parser.size)
    predictions = []
    with track_progress("Parsing held-out images", len(pixels)) as advance, device.autocast():
        for batch in pixels.split(EVAL_BATCH_SIZE):
            predictions.append(parser.predict_labels(device.copy_to_device(batch)).cpu())
            advance(len(batch))
    return compute_mask_scores(torch.cat(predictions), targets)


def compute_mask_scores(predictions: Tensor, targets: Tensor) -> ParserScores:
    """Score `predictions` against `targets`, both (N, H, W). Pixels whose target is `IGNORE_INDEX` are excluded."""
    ious, accuracies = [], []
    min_pixel_count = MIN_VIEW_FRACTION * targets[0].numel()
    for view in range(1, len(VIEWS) + 1):
        predicted, expected = (predictions == view) & (targets != IGNORE_INDEX), targets == view
        if (union := int((predicted | expected).sum())) > 0:
            ious.append(int((predicted & expected).sum()) / union)
        predicted_visible, expected_visible = (mask.sum((1, 2)) >= min_pixel_count for mask in (predicted, expected))
        accuracies.append((predicted_visible == expected_visible).double().mean().item())
    return ParserScores(100 * float(np.mean(ious or [0])), 100 * float(np.mean(accuracies)), len(targets))
