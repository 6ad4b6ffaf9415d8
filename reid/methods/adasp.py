"""Zhou et al., Adaptive Sparse Pairwise Loss for Object Re-Identification (2023)."""

import math
from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from reid.data.augment import Augmentation
from reid.data.batches import Preprocessing
from reid.data.sampling import CrossCameraSampler, Sampler
from reid.losses import cross_entropy, sparse_pairwise
from reid.losses.sparse_pairwise import Positive
from reid.methods.base import Method
from reid.methods.fast_reid import read_fast_reid_preprocessing
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock, compute_warmup_factor
from reid.methods.stage import Losses
from reid.models import Backbone, GeneralisedMean, classifier, neck
from reid.models.backbone import IBN
from reid.models.weights import StateDict, drop_prefixes, load_state_strictly, rename_keys

WARMUP_STEPS = 1500  # The backbone is frozen during the warm-up.
FINAL_LR_FACTOR = 7e-7 / 3.5e-4


class AdaSP(Method):
    class Settings(Recipe):
        backbone: str = IBN
        epochs: int = 60
        batch_instances: int = 8
        temperature: PositiveFloat = 0.05
        positive: Positive = "adasp"
        pairwise_weight: NonNegativeFloat = 0.5

    fixed_step = True
    preprocessing = Preprocessing(train_resize="bicubic", test_resize="bicubic")
    augmentation = Augmentation(erase_area=(0.02, 0.33), auto_augment=0.1)

    def __init__(self, settings: Settings, identities: int) -> None:
        super().__init__(settings, identities)
        self.backbone = Backbone(settings.backbone, settings.image_size, settings.pretrained)
        self.pool = GeneralisedMean()
        self.neck = neck(self.feature_width())
        self.classifier = classifier(self.neck.num_features, identities, std=0.01)

    def feature_width(self) -> int:
        """Return the size of the pooled feature that the neck takes."""
        return self.backbone.width

    def embed(self, images: Tensor) -> Tensor:
        return self.neck(self.pool(self.backbone(images)))

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        return self.feature_losses(self.embed(images), labels)

    def feature_losses(self, features: Tensor, labels: Tensor) -> Losses:
        """Return the identity and pairwise losses of the neck's `features` (B, D)."""
        pairwise = sparse_pairwise(features, labels, self.settings.temperature, self.settings.positive)
        return {
            "identity": cross_entropy(self.classifier(features), labels, spread="others"),
            "pairwise": self.settings.pairwise_weight * pairwise,
        }

    def sampler(self) -> Sampler:
        return CrossCameraSampler(self.settings.batch_identities, self.settings.batch_instances)

    def rate(self, clock: Clock) -> float:
        annealing_progress = max(0, clock.published_epoch(60) - 30) / 30
        cosine = FINAL_LR_FACTOR + (1 - FINAL_LR_FACTOR) * (1 + math.cos(math.pi * annealing_progress)) / 2
        return compute_warmup_factor(clock.step, clock.capped(WARMUP_STEPS), start=0.1) * cosine

    def before_step(self, clock: Clock) -> None:
        is_trainable = clock.step >= clock.capped(WARMUP_STEPS)
        if self.backbone.training != is_trainable or next(self.backbone.parameters()).requires_grad != is_trainable:
            self.backbone.train(is_trainable).requires_grad_(is_trainable)

    @classmethod
    def from_authors(cls, settings: Settings, state: StateDict) -> Self:
        method = cls(settings, identities=1)
        renames = (
            (r"^backbone\.", "backbone.network."),
            (r"^heads\.pool_layer\.", "pool."),
            (r"^heads\.bottleneck\.0\.", "neck."),
        )
        method.preprocessing = read_fast_reid_preprocessing(state, method.preprocessing)
        state = drop_prefixes(state, "heads.weight", "pixel_mean", "pixel_std")
        load_state_strictly(method, rename_keys(state, renames), "adasp", skipped=("classifier.",))
        return method
