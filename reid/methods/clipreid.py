"""Li, Sun and Li, CLIP-ReID: Image Re-Identification without Concrete Text Labels (2023)."""

import math
from dataclasses import replace
from typing import ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveFloat, field_validator, model_validator
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from reid.data.augment import Augmentation
from reid.data.batches import Preprocessing
from reid.data.image_size import ImageSize, to_image_shape
from reid.data.sampling import ShuffleSampler
from reid.errors import UserError
from reid.losses import cross_entropy, supervised_contrastive, triplet
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock, compute_step_decay_factor
from reid.methods.stage import Losses, Stage
from reid.models import classifier, clip, neck
from reid.models.weights import StateDict, drop_prefixes, extract_prefix, load_pretrained_state
from reid.runtime.device import full_precision
from reid.storage.downloads import HubFile

PROMPT_EPOCHS = 60
PROMPT_BATCH_SIZE = 64


class ClipRecipe(Recipe):
    prompt_epochs: NonNegativeInt = PROMPT_EPOCHS
    prompt_lr: PositiveFloat = 3.5e-4
    noun: Literal["person", "vehicle"] = "person"

    @property
    def total_epochs(self) -> int:
        return self.prompt_epochs + self.epochs

    @field_validator("image_size")
    @classmethod
    def _validate_patch_multiple(cls, size: ImageSize) -> ImageSize:
        if any(side % clip.STRIDE for side in to_image_shape(size)):
            raise ValueError(f"must be a multiple of {clip.STRIDE} for CLIP, but is {size}.")
        return size

    @model_validator(mode="after")
    def _scale_prompt_epochs(self) -> Self:
        if "prompt_epochs" not in self.model_fields_set:
            published_epochs = type(self).model_fields["epochs"].default
            vars(self)["prompt_epochs"] = math.ceil(PROMPT_EPOCHS * self.epochs / published_epochs)
        return self


class ClipReid(Method):
    """Stage 1 learns a prompt for each identity; stage 2 trains the image tower against those prompts' features."""

    tower: ClassVar[type[clip.ImageTower]]
    weights: ClassVar[HubFile]
    identity_weight: ClassVar[float]
    augmentation = Augmentation(erase_area=(0.02, 1 / 3), erase_fill="noise")

    def __init__(self, settings: ClipRecipe, identities: int) -> None:
        super().__init__(settings, identities)
        self.image = self.tower(settings.image_size)
        self.text = clip.TextTower(self.image.widths[1])
        self.prompts = nn.Parameter(0.02 * torch.randn(identities, clip.PROMPT_VECTORS, clip.TEXT_WIDTH))
        self.necks = nn.ModuleList(neck(width) for width in self.image.widths)
        self.classifiers = nn.ModuleList(classifier(width, identities) for width in self.image.widths)
        if state := load_pretrained_state(settings.pretrained, self.weights, "CLIP"):
            self._load_openai_weights(state)

    def embed(self, images: Tensor) -> Tensor:
        return torch.cat(self.image(images)[1:], dim=1)

    def stages(self) -> list[Stage]:
        prompt_stage = Stage(
            "prompts",
            self.settings.prompt_epochs,
            self._compute_prompt_losses,
            lambda: Adam([self.prompts], self.settings.prompt_lr, weight_decay=1e-4, fused=True),
            self._compute_prompt_lr_factor,
            ShuffleSampler(PROMPT_BATCH_SIZE),
            precompute=lambda images: self.image(images)[2],
            fixed_step=self.fixed_step,
        )
        return [prompt_stage, replace(super().stages()[0], enter=self._encode_prompts)]

    def _compute_prompt_losses(self, features: Tensor, labels: Tensor) -> Losses:
        texts = self.text(self.prompts.index_select(0, labels))
        return {
            "image_to_text": supervised_contrastive(features, texts, labels),
            "text_to_image": supervised_contrastive(texts, features, labels),
        }

    def _compute_prompt_lr_factor(self, clock: Clock) -> float:
        epoch = clock.published_epoch(PROMPT_EPOCHS, offset=1)
        if epoch < 5:
            return (1e-5 + epoch * 3.4e-4 / 5) / 3.5e-4
        return (1e-6 + 3.49e-4 * (1 + math.cos(math.pi * epoch / PROMPT_EPOCHS)) / 2) / 3.5e-4

    def _encode_prompts(self) -> None:
        self._text_features = torch.cat([self.text(prompts) for prompts in self.prompts.split(256)]).float()

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        features = self.image(images)
        heads = zip(self.classifiers, self.necks, features[1:], strict=True)
        identity = [cross_entropy(classify(norm(feature)), labels) for classify, norm, feature in heads]
        return {
            "identity": self.identity_weight * torch.stack(identity).sum(),
            "triplet": torch.stack([triplet(feature, labels) for feature in features]).sum(),
            "description": cross_entropy(full_precision(torch.mm)(features[2], self._text_features.T), labels),
        }

    def optimizer(self) -> Optimizer:
        trainable = {
            name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad and name != "prompts"
        }
        groups = [
            {"params": [tensor for name, tensor in trainable.items() if "bias" not in name]},
            {"params": [tensor for name, tensor in trainable.items() if "bias" in name], "lr": 2 * self.settings.lr},
        ]
        return Adam(groups, self.settings.lr, weight_decay=self.settings.weight_decay, fused=True)

    @classmethod
    def download(cls, settings: ClipRecipe) -> HubFile:
        return cls.weights

    def _load_openai_weights(self, state: StateDict) -> None:
        if "token_embedding.weight" not in state:
            raise UserError(f"CLIP-ReID needs both of CLIP's towers under OpenAI's names, as in {self.weights}.")
        self.image.load_openai(extract_prefix(state, "visual."), resize=True)
        token_embeddings = state["token_embedding.weight"]
        suffix = [clip.NOUN_TOKENS[self.settings.noun], *clip.END_TOKENS]
        unused_prefixes = (
            "visual.",
            "token_embedding",
            "logit_scale",
            "input_resolution",
            "context_length",
            "vocab_size",
        )
        self.text.load_openai(
            drop_prefixes(state, *unused_prefixes), token_embeddings[clip.PREFIX_TOKENS], token_embeddings[suffix]
        )

    @classmethod
    def from_authors(cls, settings: ClipRecipe, state: StateDict) -> Self:
        if "cv_embed" in state:
            raise UserError("This checkpoint has camera or view embeddings, which reid's CLIP-ReID does not use.")
        prompt_state = extract_prefix(state, "prompt_learner.")
        method = cls(settings, len(prompt_state.get("cls_ctx", [0])))
        method.image.load_openai(extract_prefix(state, "image_encoder."), resize=False)
        if {"cls_ctx", "token_prefix", "token_suffix"} <= prompt_state.keys():
            method.text.load_openai(
                extract_prefix(state, "text_encoder."), prompt_state["token_prefix"][0], prompt_state["token_suffix"][0]
            )
            method.prompts.data.copy_(prompt_state["cls_ctx"])
        return method


class ClipReidResNet(ClipReid):
    Settings = ClipRecipe
    tower = clip.ResNetTower
    weights = HubFile("timm/resnet50_clip.openai", "open_clip_model.safetensors")
    identity_weight = 1
    fixed_step = True
    preprocessing = Preprocessing(train_resize="bicubic")

    def rate(self, clock: Clock) -> float:
        return compute_step_decay_factor(clock, epochs=120, start=0.01, drops=(39, 69), warmup_offset=1)


class ClipReidVit(ClipReid):
    class Settings(ClipRecipe):
        epochs: int = 60
        lr: float = 5e-6
        weight_decay: float = 1e-4

    tower = clip.VisionTower
    weights = HubFile("timm/vit_base_patch16_clip_224.openai", "open_clip_model.safetensors")
    identity_weight = 0.25
    fixed_step = True
    preprocessing = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), train_resize="bicubic")

    def rate(self, clock: Clock) -> float:
        return compute_step_decay_factor(clock, epochs=60, start=0.1, drops=(29, 49), warmup_offset=1)
