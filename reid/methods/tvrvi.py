"""After Zhu and Feng, Transformer-based vehicle re-identification with view information (2025), which has no code."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from reid.data.augment import Augmentation
from reid.data.masks import MIN_VIEW_FRACTION, VIEWS
from reid.losses import centre, cross_entropy, hardest_triplets, soft_nearest_neighbour, triplet
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock, compute_warmup_factor
from reid.methods.stage import Losses
from reid.models import Backbone, classifier, neck
from reid.models.distance import compute_view_distances, prepare_common_view_distance
from reid.models.view_branch import ViewBranch, extract_view_maps
from reid.models.view_parser import ParserSettings, ViewParser

CENTER_WEIGHT = 0.05


class Tvrvi(Method):
    """An embedding is (6, width): a unit vector for the whole vehicle, then one per view, or zeros if it is absent."""

    class Settings(Recipe, ParserSettings):
        backbone: str = "swin_tiny_patch4_window7_224.ms_in22k"
        image_size: int | tuple[int, int] = 224
        epochs: int = 300
        lr: float = 1e-4
        weight_decay: float = 0.05
        batch_identities: int = 8
        local: Literal["views", "crops", "none"] = "views"
        view_embedding: Literal["learned", "random"] = "learned"
        alpha: float = -0.01
        view_triplet_weight: NonNegativeFloat = 1
        flip: bool = False

    fixed_step = True
    distance = staticmethod(prepare_common_view_distance)
    test_crops: Tensor

    def __init__(self, settings: Settings, identities: int) -> None:
        super().__init__(settings, identities)
        self.augmentation = Augmentation(flip=0.5 * settings.flip)
        self.backbone = Backbone(settings.backbone, settings.image_size, settings.pretrained)
        self.neck = neck(self.backbone.width)
        self.classifier = classifier(self.backbone.width, identities)
        if settings.local != "none":
            self.branch = ViewBranch(self.backbone, settings.image_size)
        if settings.local == "crops":
            self.register_buffer("test_crops", torch.rand(1, len(VIEWS), 2, 2))
        if settings.local == "views":
            initial_values = 0.02 * torch.randn(len(VIEWS), self.branch.width)
            self.view_embedding = nn.Parameter(initial_values) if settings.view_embedding == "learned" else None
            self.parser = ViewParser(settings.parser_width, settings.parser_size).freeze()

    @classmethod
    def needs_parser(cls, settings: dict[str, object]) -> bool:
        return settings["local"] == "views"

    def _extract_features(self, images: Tensor) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Return the global feature (B, D), the local branch's layers (B, 5, C), and the present views (B, 5)."""
        if self.settings.local == "none":
            return self.neck(self.backbone(images).mean((2, 3))), [], None
        output, maps = extract_view_maps(self.backbone, images[:, :3], self.branch.swin)
        regions = self._compute_regions(images)
        present = regions.mean((2, 3)) >= MIN_VIEW_FRACTION
        global_features = self.neck(output.mean((2, 3)))
        return global_features, self.branch(maps, regions, present, self._get_view_embeddings(images)), present

    def _compute_regions(self, images: Tensor) -> Tensor:
        """Return a binary mask (B, 5, H, W) for each view, or for each random crop."""
        if self.settings.local == "views":
            return (images[:, 3:] == torch.arange(1, len(VIEWS) + 1, device=images.device)[:, None, None]).float()
        uniform = self.test_crops.expand(len(images), -1, -1, -1)
        extents, starts = (torch.rand_like(uniform) if self.training else uniform)[..., None].unbind(2)
        extents = 0.25 + 0.5 * extents
        spans = []
        for axis, side in enumerate(images.shape[2:]):
            offsets = torch.linspace(0, 1, side, device=images.device) - (starts * (1 - extents))[:, :, axis]
            spans.append((offsets >= 0) & (offsets <= extents[:, :, axis]))
        return (spans[0][..., None] & spans[1][..., None, :]).float()

    def _get_view_embeddings(self, images: Tensor) -> Tensor | float:
        if self.settings.local == "crops":
            return 0
        if self.view_embedding is not None:
            return self.view_embedding
        # Fixed random values would still identify the views. Evaluation uses their mean, 0, to be deterministic.
        return torch.randn(len(images), len(VIEWS), self.branch.width, device=images.device) if self.training else 0

    def embed(self, images: Tensor) -> Tensor:
        global_features, layers, present = self._extract_features(images)
        if present is None:
            return F.normalize(global_features.float())[:, None]
        views = F.pad(_normalize_views(layers[-1], present), (0, global_features.shape[1] - self.branch.width))
        return torch.cat([F.normalize(global_features.float())[:, None], views], dim=1)

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        global_features, layers, present = self._extract_features(images)
        unit_features = F.normalize(global_features.float())
        losses = {
            "identity": cross_entropy(self.classifier(global_features), labels, smoothing=0),
            "triplet": triplet(unit_features, labels, margin=None, squared=True),
            "centre": CENTER_WEIGHT * centre(unit_features, labels),
        }
        if present is None:
            return losses
        views = _normalize_views(layers[-1], present)
        distances, shared_counts = compute_view_distances(views, views)
        usable = (shared_counts > 0) & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        losses["view_triplet"] = self.settings.view_triplet_weight * hardest_triplets(distances, labels, None, usable)
        if self.settings.local == "views":
            view_labels = torch.arange(len(VIEWS), device=labels.device).repeat(len(labels))
            terms = [soft_nearest_neighbour(layer.flatten(0, 1), view_labels, present.flatten()) for layer in layers]
            losses["view_neighbours"] = terms[-1] + self.settings.alpha * torch.stack(terms[:-1]).sum()
        return losses

    def optimizer(self) -> Optimizer:
        decayed: list[nn.Parameter] = []
        undecayed: list[nn.Parameter] = []
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                is_table = any(word in name for word in ("position_bias", "pos_embed", "view_embedding"))
                (decayed if parameter.ndim > 1 and not is_table else undecayed).append(parameter)
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
        return AdamW(groups, self.settings.lr, weight_decay=self.settings.weight_decay, fused=True)

    def rate(self, clock: Clock) -> float:
        epoch = min(1, clock.step / clock.steps) * 300
        return compute_warmup_factor(epoch, 20, start=0.01) * (1 + math.cos(math.pi * max(0, epoch - 20) / 280)) / 2


def _normalize_views(features: Tensor, present: Tensor) -> Tensor:
    return F.normalize(features.float(), dim=2) * present[..., None]
