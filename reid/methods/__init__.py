"""The built-in methods, one per file, and every type that a method's hooks need."""

from reid.data.augment import Augmentation
from reid.data.batches import Preprocessing
from reid.data.sampling import CrossCameraSampler, PKSampler, Sampler, ShuffleSampler, TrainingLabels
from reid.methods.base import Method
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock, compute_step_decay_factor, compute_warmup_factor
from reid.methods.stage import BatchLosses, Losses, Stage, TrainingBatch
from reid.methods.training_set import TrainingSetInfo
from reid.models.distance import Distance

__all__ = [
    "Augmentation",
    "BatchLosses",
    "Clock",
    "CrossCameraSampler",
    "Distance",
    "Losses",
    "Method",
    "PKSampler",
    "Preprocessing",
    "Recipe",
    "Sampler",
    "ShuffleSampler",
    "Stage",
    "TrainingBatch",
    "TrainingLabels",
    "TrainingSetInfo",
    "compute_step_decay_factor",
    "compute_warmup_factor",
]
