"""AdaSP trained on a clean and an online-weathered view of each image, with a loss that aligns their embeddings."""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor

from reid.data.sampling import Sampler, TrainingLabels
from reid.methods.adasp import AdaSP
from reid.methods.schedule import Clock
from reid.methods.stage import Losses
from reid.weather.names import CLEAN, MIXED


class AllWeather(AdaSP):
    class Settings(AdaSP.Settings):
        agreement_weight: NonNegativeFloat = 1
        pooled_maps: PositiveInt = 3
        vary_severity: bool = True
        mirror: bool = True
        freeze: bool = False

        @model_validator(mode="after")
        def _validate_batch_can_be_halved(self) -> Self:
            if not any(side > 2 and side % 2 == 0 for side in (self.batch_identities, self.batch_instances)):
                raise ValueError(
                    "batch_identities or batch_instances must be even and at least 4: half a batch is weathered."
                )
            return self

    version = 2
    weather = MIXED
    fixed_step = True

    def feature_width(self) -> int:
        maps = self.backbone.sample_maps(self.settings.image_size)
        return sum(feature_map.shape[1] for feature_map in maps[-self.settings.pooled_maps :])

    def features(self, images: Tensor) -> Tensor:
        """Pool the last `pooled_maps` stages into (B, D). Earlier stages keep color and texture."""
        maps = self.backbone.with_inner_maps(images)[1][-self.settings.pooled_maps :]
        return self.neck(torch.cat([self.pool(feature_map) for feature_map in maps], dim=1))

    def embed(self, images: Tensor) -> Tensor:
        return self.features(images) + self.features(images.flip(3)) if self.settings.mirror else self.features(images)

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        features = self.features(images)
        clean, weathered = features.float().chunk(2)
        # The clean view is detached, so only the weathered view's embedding moves.
        agreement = 1 - F.cosine_similarity(clean.detach(), weathered).mean()
        return self.feature_losses(features, labels) | {"agreement": self.settings.agreement_weight * agreement}

    def sampler(self) -> Sampler:
        """Take half of each of AdaSP's batches and repeat it, which keeps the step count and the batch size."""
        sample_full_batches = super().sampler()
        identities, instances = self.settings.batch_identities, self.settings.batch_instances

        def halve_batch(batch: np.ndarray) -> np.ndarray:
            grid = batch.reshape(identities, instances)
            return grid[:, : instances // 2] if instances % 2 == 0 and instances > 2 else grid[: identities // 2]

        def sample_batches(labels: TrainingLabels, rng: np.random.Generator) -> list[np.ndarray]:
            return [np.tile(halve_batch(batch).ravel(), 2) for batch in sample_full_batches(labels, rng)]

        return sample_batches

    def weathers(self, mix: tuple[str, ...], count: int, rng: np.random.Generator) -> list[str]:
        names = super().weathers(tuple(weather for weather in mix if weather != CLEAN), count // 2, rng)
        if self.settings.vary_severity:
            names = [name if ":" in name or rng.random() < 0.5 else f"{name}:{rng.integers(1, 6)}" for name in names]
        return [CLEAN] * (count // 2) + names

    def before_step(self, clock: Clock) -> None:
        if self.settings.freeze:
            super().before_step(clock)
