"""The metrics that are stored for each epoch."""

from operator import not_

from pydantic import BaseModel, Field


class EpochMetrics(BaseModel):
    """One entry of a trial's history. The field names are JSON keys in stored records."""

    stage: str
    steps: int
    losses: dict[str, float]  # The mean of each part over the epoch's steps, and their sum as "total".
    lr: float
    images: int
    seconds: float
    finished_at: float
    validation: dict[str, float] = {}
    # The fields below are omitted when empty, so that the epochs of older records are stored again unchanged.
    execution: str | None = Field(None, exclude_if=not_)  # "eager", "compiled", "graph" or "compiled+graph".
    fallback: str | None = Field(None, exclude_if=not_)  # Why the tuned path was abandoned.
    system: dict[str, float] = Field(default_factory=dict, exclude_if=not_)  # CPU and GPU utilization and memory.

    @property
    def images_per_second(self) -> float:
        return self.images / self.seconds
