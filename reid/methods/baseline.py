"""Luo et al., Bag of Tricks and a Strong Baseline for Deep Person Re-identification (2019)."""

from torch import Tensor

from reid.losses import cross_entropy, triplet
from reid.methods.base import Method
from reid.methods.fast_reid import FastReidModel
from reid.methods.recipe import Recipe
from reid.methods.stage import Losses
from reid.models import Backbone, classifier, neck
from reid.models.weights import StateDict


class Baseline(Method):
    class Settings(Recipe):
        backbone: str = "resnet50.tv_in1k"

    fixed_step = True

    def __init__(self, settings: Settings, identities: int) -> None:
        super().__init__(settings, identities)
        self.backbone = Backbone(settings.backbone, settings.image_size, settings.pretrained)
        self.neck = neck(self.backbone.width)
        self.classifier = classifier(self.backbone.width, identities)

    def embed(self, images: Tensor) -> Tensor:
        return self.neck(self.backbone(images).mean((2, 3)))

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        features = self.backbone(images).mean((2, 3))
        return {
            "identity": cross_entropy(self.classifier(self.neck(features)), labels),
            "triplet": triplet(features, labels),
        }

    @classmethod
    def get_checkpoint_settings(cls) -> type[Recipe]:
        return FastReidModel.Settings if cls is Baseline else cls.Settings

    @classmethod
    def from_authors(cls, settings: FastReidModel.Settings, state: StateDict) -> Method:
        """Load a checkpoint of fast-reid, which is where the authors maintain this baseline."""
        if cls is not Baseline:  # A subclass has a network of its own, which FastReidModel would not run.
            return super().from_authors(settings, state)
        return FastReidModel(settings, state)
