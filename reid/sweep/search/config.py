"""The `search:` section of a sweep file."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from reid.utils.config import Settings

RANGE_KINDS = ("uniform", "log_uniform", "int_uniform", "int_log_uniform", "choice")


class SearchRange(Settings):
    """The values of one searched setting. Both bounds of a range are inclusive."""

    uniform: tuple[float, float] | None = None
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    int_uniform: tuple[int, int] | None = None
    int_log_uniform: tuple[PositiveInt, PositiveInt] | None = None
    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    step: PositiveInt = 1  # The distance between the values of `int_uniform`.

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in RANGE_KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(RANGE_KINDS)}, such as uniform: [low, high].")
        if self.step != 1 and not self.int_uniform:
            raise ValueError("step applies only to int_uniform.")
        if self.choice:
            return self
        low, high = self.bounds
        if low >= high:
            raise ValueError(f"the low end must come first, but the range is {[low, high]}.")
        if self.int_uniform and (high - low) % self.step:
            raise ValueError(f"step={self.step} must divide the width of the range {[low, high]}.")
        return self

    @property
    def bounds(self) -> tuple[Any, Any]:
        """`(low, high)`. A `choice` has no bounds."""
        bounds = self.uniform or self.log_uniform or self.int_uniform or self.int_log_uniform
        assert bounds
        return bounds

    @property
    def is_continuous(self) -> bool:
        return bool(self.uniform or self.log_uniform)

    @property
    def is_logarithmic(self) -> bool:
        return bool(self.log_uniform or self.int_log_uniform)

    def dump_for_fingerprint(self) -> dict[str, Any]:
        """Return the hashed fields. The integer fields are omitted at their defaults, as stored keys require."""
        defaults = dict.fromkeys(("uniform", "log_uniform", "choice"))
        return defaults | self.model_dump(mode="json", exclude_defaults=True)


type SearchSpace = dict[str, SearchRange]


class SearchSettings(Settings):
    space: dict[str, SearchRange] = Field(default_factory=dict)  # Searched for every method. A variant can add more.
    budget: Annotated[int, Field(ge=1, le=10_000)]  # The number of candidates per method.
    objective: Literal["mean", "worst"] = "mean"  # How validation mAP is reduced over `evaluate.weather`.
    reduction: Annotated[int, Field(ge=2)] = 3
    rungs: Annotated[int, Field(ge=1, le=10)] = 3
    batch: PositiveInt = 8  # Proposals are random until this many candidates have a score.
    confirm_seeds: Annotated[int, Field(ge=1, le=100)] = 3

    def get_rung_sizes(self, candidate_count: int) -> list[int]:
        """Return the number of candidates at each rung, unless too many fail."""
        return [math.ceil(candidate_count / self.reduction**rung_index) for rung_index in range(self.rungs)]
