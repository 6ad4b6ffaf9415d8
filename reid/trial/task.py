"""A trial together with the evaluations that are requested of it."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, PositiveInt

from reid.errors import UserError, format_truncated_list
from reid.evaluation.evaluator import Evaluation
from reid.trial.config import Trial
from reid.trial.data_config import DataConfig, DatasetCache
from reid.utils.config import Name, OneOrMore, Settings
from reid.weather.names import WeatherName


class EvaluationConfig(Settings):
    """The `evaluate:` section of a sweep file."""

    weather: Annotated[list[WeatherName], OneOrMore] = Field(default_factory=list)
    gallery_weather: Annotated[list[WeatherName], OneOrMore] = Field(default_factory=list)
    datasets: Annotated[list[Name], OneOrMore] = Field(default_factory=list)
    splits: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    validation: bool = True  # Whether validation splits are scored too.
    rerank: bool = False
    every: PositiveInt | None = None

    def build_evaluations(self, data: DataConfig, datasets: DatasetCache) -> list[Evaluation]:
        """Return the evaluations on the training dataset of `data`, and on any other `self.datasets`."""
        splits = [
            (dataset, name)
            for dataset in (datasets.open(name, data) for name in dict.fromkeys([data.dataset, *self.datasets]))
            for name, split in dataset.record.splits.items()
            if self.validation or not split.validation
        ]
        available = list(dict.fromkeys(name for _, name in splits))
        if not available:
            raise UserError(
                f"'{data.dataset}' has nothing to score on. Import it again with --holdout 0.2 --replace, set "
                "`validation`, or name another dataset under evaluate.datasets."
            )
        if unknown := [name for name in self.splits if name not in available]:
            raise UserError(
                f"There is no split named {format_truncated_list(unknown)}. Choose from: "
                f"{format_truncated_list(available)}."
            )
        evaluations = [
            Evaluation(dataset, split, data.get_condition(query, dataset), data.get_condition(gallery, dataset), rerank)
            for dataset, split in splits
            if split in (self.splits or available)
            for query in dict.fromkeys(self.weather or data.test_weathers)
            for gallery in dict.fromkeys(self.gallery_weather or [query])
            for rerank in ([False, True] if self.rerank else [False])
        ]
        # Two names, such as `snow` and `snow:3`, may be one condition.
        unique = {(item.dataset, item.split, item.fingerprint): item for item in evaluations}
        return list(unique.values())

    def build_validations(self, data: DataConfig, datasets: DatasetCache) -> list[Evaluation]:
        """Return the evaluations on the validation splits of the training dataset."""
        splits = [name for name, split in datasets.open(data.dataset, data).record.splits.items() if split.validation]
        if not splits:
            raise UserError(
                f"'{data.dataset}' has no validation identities. Set some aside from training with `validation: 0.1`."
            )
        changes = {"datasets": [], "splits": splits, "validation": True, "rerank": False}
        return self.model_copy(update=changes).build_evaluations(data, datasets)


@dataclass(frozen=True, repr=False, eq=False)
class TrialTask:
    """All work that is requested of a trial. The planner splits it into a `TrainingTask` and an `EvaluationTask`."""

    trial: Trial
    evaluations: list[Evaluation]
    every: int | None = None  # Score `validations` after every this many epochs.
    validations: list[Evaluation] = field(default_factory=list)
    pause_at: int | None = None  # Score the weights of this epoch and stop, keeping the checkpoint.

    @property
    def last_epoch(self) -> int:
        return self.pause_at or self.trial.config.total_epochs

    def get_pending_evaluations(self) -> list[Evaluation]:
        finished = self.trial.store.list_finished_evaluations(self.pause_at)
        return [evaluation for evaluation in self.evaluations if evaluation.fingerprint not in finished]

    def needs_training(self) -> bool:
        return self.pause_at is not None or not self.trial.store.marker.exists()

    def count_training_pixels(self) -> int:
        """Return how many pixels pass through the network in training, as an estimate of the trial's duration."""
        height, width = self.trial.config.recipe.image_shape
        return self.last_epoch * self.trial.dataset.record.train_counts.images * height * width
