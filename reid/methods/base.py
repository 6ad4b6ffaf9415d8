"""The base class of methods."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reid.data.augment import Augmentation
from reid.data.batches import Preprocessing
from reid.data.sampling import PKSampler, Sampler
from reid.errors import UserError
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock, compute_step_decay_factor
from reid.methods.stage import BatchLosses, Losses, Stage, TrainingBatch
from reid.methods.training_set import TrainingSetInfo
from reid.models.backbone import get_backbone_download
from reid.models.distance import prepare_cosine_distance
from reid.models.view_parser import ViewParser
from reid.models.weights import StateDict
from reid.storage.downloads import Download


class Method(nn.Module):
    """A network together with its training recipe.

    A subclass builds the network in `__init__`, and defines `embed` and either `losses` or `compute_losses`. Every
    other hook defaults to the baseline's recipe.

    Attributes:
        Settings: The class of `settings`.
        version: A built-in method increments it whenever its results change.
        weather: The only training weather that the method supports, if it has such a restriction.
        fixed_step: Whether the losses run the same operations at every step, until a parameter is frozen or unfrozen.
            The step can then be replayed as a CUDA graph. A subclass may break this, so it is not inherited.
        attribute_columns: The dataset's attribute columns to load into `TrainingBatch.attributes`.
        preprocessing: Resizing and normalization.
        augmentation: The random transforms of training images.
        distance: Maps gallery embeddings to a function from query embeddings to distances (queries, gallery).
            A subclass may instead define it as `distance(self, query, gallery)`.
        training_set: The sizes and label names of the training set. It is available throughout `__init__`.
        parser: If set, images arrive with their view masks as a fourth channel.
    """

    Settings: ClassVar[type[Recipe]] = Recipe
    version: ClassVar[int] = 1
    weather: ClassVar[str | None] = None
    fixed_step: ClassVar[bool] = False
    attribute_columns: ClassVar[tuple[str, ...]] = ()
    embeds_cameras: ClassVar[bool] = False  # Derived from the signature of `embed`.
    preprocessing = Preprocessing()
    augmentation = Augmentation()
    distance = staticmethod(prepare_cosine_distance)
    training_set: TrainingSetInfo

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.fixed_step = vars(cls).get("fixed_step", False)
        cls.embeds_cameras = callable(cls.embed) and "cameras" in inspect.signature(cls.embed).parameters
        _adapt_pairwise_distance(cls)

    def __init__(self, settings: Any, identities: int) -> None:
        super().__init__()
        self.settings = settings
        self.identities = identities
        self.parser: ViewParser | None = None
        if "training_set" not in vars(self):  # `build_method` sets it before calling `__init__`.
            self.training_set = TrainingSetInfo(identities)

    def embed(self, images: Tensor) -> Tensor:
        """Return the embeddings (B, D) of normalized `images` (B, 3, H, W). It may also take `cameras` (B,)."""
        raise NotImplementedError

    def losses(self, images: Tensor, labels: Tensor) -> Losses:
        """Return the weighted loss terms of normalized `images` (B, 3, H, W) with identity `labels` (B,)."""
        raise NotImplementedError

    def compute_losses(self, batch: TrainingBatch) -> Losses:
        """Return the loss terms of `batch`. Override it instead of `losses` to read more than images and labels."""
        return self.losses(batch.images, batch.labels)

    def optimizer(self) -> Optimizer:
        """Create the optimizer. Each group's `lr` is the base that `rate` multiplies."""
        return torch.optim.Adam(self.trainable(), self.settings.lr, weight_decay=self.settings.weight_decay, fused=True)

    def rate(self, clock: Clock) -> float:
        """Return the multiplier of each parameter group's learning rate at `clock`."""
        return compute_step_decay_factor(clock, epochs=120, start=0.1, drops=(40, 70))

    def sampler(self) -> Sampler:
        """Return the function that samples an epoch's batches."""
        return PKSampler(self.settings.batch_identities, self.settings.batch_instances)

    def weathers(self, mix: tuple[str, ...], count: int, rng: np.random.Generator) -> list[str]:
        """With `weather: mixed`, sample a weather from `mix` for each of the `count` images of a batch."""
        return [mix[index] for index in rng.integers(len(mix), size=count)]

    def before_step(self, clock: Clock) -> None:
        """Run before each forward pass, for example to freeze layers. For exact resuming, depend only on `clock`."""

    def after_step(self, clock: Clock) -> None:
        """Run after each optimizer step, without gradients, for example to update an averaged teacher."""

    def stages(self) -> list[Stage]:
        """Return the training stages in order. The default is one stage made of this class's hooks."""
        reads_batch = type(self).compute_losses is not Method.compute_losses
        stage = Stage(
            name="train",
            epochs=self.settings.epochs,
            losses=BatchLosses(self.compute_losses) if reads_batch else self.losses,
            optimizer=self.optimizer,
            rate=self.rate,
            sampler=self.sampler(),
            before_step=self.before_step,
            fixed_step=self.fixed_step,
            after_step=self.after_step,
        )
        return [stage]

    def trainable(self) -> list[nn.Parameter]:
        """Return the parameters that require gradients."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def compute_embeddings(self, images: Tensor, cameras: Tensor | None = None) -> Tensor:
        """Call `embed` with the arguments that it takes. `cameras=None` marks every image's camera as unknown."""
        if not self.embeds_cameras:
            return self.embed(images)
        if cameras is None:
            cameras = images.new_full(images.shape[:1], self.training_set.camera_count, dtype=torch.int64)
        return self.embed(images, cameras=cameras)  # type: ignore[call-arg]

    def append_input_channels(self, pixels: Tensor) -> Tensor:
        """Append to uint8 `pixels` (B, H, W, 3) the channels that this method takes besides RGB: its view masks."""
        if self.parser is None:
            return pixels
        return torch.cat([pixels, self.parser.predict_labels(pixels)[..., None]], dim=3)

    def create_example_images(self, count: int) -> Tensor:
        """Return `count` blank, channels-last inputs for `embed`, on the device of the parameters."""
        device = next(self.parameters(), torch.empty(0)).device
        shape = (count, *self.settings.image_shape, 3 if self.parser is None else 4)
        return torch.zeros(shape, device=device).permute(0, 3, 1, 2)

    @classmethod
    def needs_parser(cls, settings: dict[str, object]) -> bool:
        """Return whether `__init__` sets `parser` under `settings`. Its weights are then loaded before training."""
        return False

    @classmethod
    def download(cls, settings: Any) -> Download | None:
        """Return the file that `pretrained: true` fetches, so that it can be fetched before training starts."""
        return get_backbone_download(settings.backbone) if hasattr(settings, "backbone") else None

    @classmethod
    def get_checkpoint_settings(cls) -> type[Recipe]:
        """Return the class of the `settings` that `from_authors` takes."""
        return cls.Settings

    @classmethod
    def from_authors(cls, settings: Any, state: StateDict) -> "Method":
        """Build the method from `state`, a checkpoint of its authors' code. Training-only layers may stay random."""
        raise UserError(f"{cls.__name__} has no authors' checkpoints. Give a weight file that reid wrote.")


def accepts_arguments(function: Callable[..., Any], count: int) -> bool:
    """Return whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _adapt_pairwise_distance(cls: type[Method]) -> None:
    """If `cls.distance` takes `(query, gallery)`, make it also take `(gallery)`, which is how the scorer calls it."""
    hook = inspect.getattr_static(cls, "distance")
    if not (inspect.isfunction(hook) or isinstance(hook, staticmethod | classmethod)):
        return
    unbound = hook.__get__(object(), cls)
    if accepts_arguments(unbound, 1) or not accepts_arguments(unbound, 2):
        return

    def distance(self: Method, *embeddings: Tensor, **keywords: Tensor) -> Any:
        compute_distances = hook.__get__(self, type(self))
        if len(embeddings) == 1 and not keywords:
            return partial(_call_with_gallery, compute_distances, embeddings[0])
        return compute_distances(*embeddings, **keywords)

    cls.distance = distance  # type: ignore[assignment]


def _call_with_gallery(compute_distances: Callable[[Tensor, Tensor], Tensor], gallery: Tensor, query: Tensor) -> Tensor:
    return compute_distances(query, gallery)
