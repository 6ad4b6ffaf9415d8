"""Gu et al., MSINet: Twins Contrastive Search of Multi-Scale Interaction for Object ReID (2023)."""

from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from reid.data.augment import Augmentation
from reid.losses import cross_entropy, spatial_alignment, triplet
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock, compute_step_decay_factor
from reid.methods.stage import Losses
from reid.models import classifier, neck
from reid.models.msinet import SEARCHED, WIDTHS, Interaction, MsiNetwork
from reid.models.weights import StateDict, load_pretrained_state, load_state_strictly, rename_keys

PART_WIDTH = 128
ALIGNMENT_WEIGHT = 2.0


def _create_head(width: int, identities: int) -> nn.Sequential:
    return nn.Sequential(classifier(width, width, 0.01), neck(width), classifier(width, identities, 0.01, bias=True))


def _disable_float16_autocast(images: Tensor) -> AbstractContextManager[Any]:
    """MSINet's activations overflow in float16, though not in bfloat16. The authors train in float32."""
    device_type = images.device.type
    is_float16 = torch.get_autocast_dtype(device_type) == torch.float16
    return torch.autocast(device_type, enabled=False) if is_float16 else nullcontext()


class MsiNet(Method):
    class Settings(Recipe):
        epochs: int = 350
        lr: float = 0.065
        pretrained: bool | str = False
        interactions: Annotated[tuple[Interaction, ...], Field(min_length=12, max_length=12)] = SEARCHED
        spatial_alignment: bool = False

    fixed_step = True
    augmentation = Augmentation(erase_fill=(0.4914, 0.4822, 0.4465))

    def __init__(self, settings: Settings, identities: int) -> None:
        super().__init__(settings, identities)
        self.network = MsiNetwork(settings.interactions)
        self.part_conv = nn.Conv2d(WIDTHS[-2], PART_WIDTH, 1)
        self.heads = nn.ModuleList([_create_head(WIDTHS[-1], identities), _create_head(2 * PART_WIDTH, identities)])
        self.query_and_key = nn.ModuleList(
            nn.Conv2d(WIDTHS[-1], WIDTHS[-1] // 8, 1) for _ in range(2 if settings.spatial_alignment else 0)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        if state := load_pretrained_state(settings.pretrained, None, "msinet"):
            self._load_checkpoint(state)

    def _extract_features(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the global feature (B, 512) and the part feature (B, 256), and the last feature map."""
        inner_map, last_map = self.network(images)
        halves = F.adaptive_avg_pool2d(self.part_conv(inner_map), (2, 1))
        return [last_map.mean((2, 3)), halves.transpose(1, 2).flatten(1)], last_map

    def embed(self, images: Tensor) -> Tensor:
        with _disable_float16_autocast(images):
            return torch.cat(self._extract_features(images)[0], dim=1)

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        with _disable_float16_autocast(images):
            return self._compute_loss_terms(images, labels)

    def _compute_loss_terms(self, images: Tensor, labels: Tensor) -> Losses:
        features, maps = self._extract_features(images)
        identity = [cross_entropy(head(feature), labels) for head, feature in zip(self.heads, features, strict=True)]
        losses = {
            "identity": torch.stack(identity).sum(),
            "triplet": torch.stack([triplet(F.normalize(feature.float()), labels) for feature in features]).sum(),
        }
        if self.settings.spatial_alignment:
            queries, keys = (project(maps) for project in self.query_and_key)
            losses["alignment"] = ALIGNMENT_WEIGHT * torch.add(*spatial_alignment(maps, queries, keys, labels))
        return losses

    def optimizer(self) -> Optimizer:
        return SGD(self.trainable(), self.settings.lr, 0.9, weight_decay=self.settings.weight_decay, fused=True)

    def rate(self, clock: Clock) -> float:
        return compute_step_decay_factor(clock, epochs=350, start=0.01, drops=(150, 225, 300))

    def _load_checkpoint(self, state: StateDict) -> None:
        renames = (
            (r"^(conv1|cells)\.", r"network.\1."),
            (r"^f_conv\.", "part_conv."),
            *((rf"^{name}\.", f"heads.0.{index}.") for index, name in enumerate(("fc", "head", "classifier"))),
            *((rf"^f_{name}\.", f"heads.1.{index}.") for index, name in enumerate(("fc", "head", "classifier"))),
            (r"^align_module\.", "query_and_key."),
        )
        load_state_strictly(
            self, rename_keys(state, renames), "msinet", skipped=("heads.0.2.", "heads.1.2.", "query_and_key.")
        )

    @classmethod
    def from_authors(cls, settings: Settings, state: StateDict) -> Self:
        method = cls(settings, identities=1)
        method._load_checkpoint(state)
        return method
