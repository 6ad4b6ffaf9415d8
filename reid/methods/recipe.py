"""The settings that every method has."""

import json
import math
from collections.abc import Iterator
from typing import Any, Self

from pydantic import ValidationError, ValidationInfo, field_validator, model_validator

from reid.data.image_size import to_image_shape
from reid.utils.config import Settings

LIMITS = {
    "image_size": (32, 2048),
    "epochs": (0, 100_000),
    "lr": (0, None),
    "weight_decay": (0, None),
    "batch_identities": (2, 4096),
    "batch_instances": (2, 4096),
}
BOOLEAN_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class Recipe(Settings):
    """The settings of every method. A subclass overrides the defaults with its published values, and adds fields."""

    image_size: int | tuple[int, int] = 256
    epochs: int = 120
    lr: float = 3.5e-4
    weight_decay: float = 5e-4
    batch_identities: int = 16
    batch_instances: int = 4
    pretrained: bool | str = True

    @property
    def total_epochs(self) -> int:
        """The number of epochs over all stages."""
        return self.epochs

    @property
    def image_shape(self) -> tuple[int, int]:
        """`image_size` as `(height, width)`."""
        return to_image_shape(self.image_size)

    def count_batch_pixels(self) -> int:
        return self.batch_identities * self.batch_instances * math.prod(self.image_shape)

    def to_json_values(self) -> dict[str, Any]:
        """Return the settings as JSON values that are the same in every process."""
        return _sort_sets(self.model_dump(), self.model_dump(mode="json"))

    # Bounds given in `Field` would be lost when a subclass overrides the field's default.
    @field_validator(*LIMITS)
    @classmethod
    def _validate_limits(cls, value: Any, info: ValidationInfo) -> Any:
        low, high = LIMITS[str(info.field_name)]
        for number in value if isinstance(value, tuple) else [value]:
            if number < low or (high and number > high):
                upper_bound = f" and at most {high:,}" if high else ""
                raise ValueError(f"must be at least {low}{upper_bound}, but is {number}.")
        return value

    @field_validator("image_size", mode="wrap")
    @classmethod
    def _parse_image_size(cls, value: Any, parse: Any) -> Any:
        """Reduce a square `[side, side]` to `side`, so that both spellings are one trial."""
        if isinstance(value, list | tuple) and len(value) == 2 and value[0] == value[1]:
            value = value[0]
        try:
            return parse(value)
        except ValidationError as error:
            if any(problem["type"] == "value_error" for problem in error.errors()):  # From another validator.
                raise
            accepts_pair = cls.model_fields["image_size"].annotation is not int
            alternative = "or [height, width]" if accepts_pair else "(this method declares `image_size: int`)"
            raise ValueError(f"must be a number of pixels {alternative}, but is {value!r}.") from None

    @field_validator("pretrained", mode="before")
    @classmethod
    def _parse_boolean_word(cls, value: Any) -> Any:
        return BOOLEAN_WORDS.get(value.lower(), value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _order_sets(self) -> Self:
        """Make sets of strings iterate in sorted order. Python's own order differs from process to process."""
        for name, value in vars(self).items():
            if isinstance(value, set | frozenset) and all(isinstance(item, str) for item in value):
                vars(self)[name] = _SortedSet(value) if isinstance(value, set) else _SortedFrozenSet(value)
        return self


class _SortedSet(set[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))


class _SortedFrozenSet(frozenset[str]):
    def __iter__(self) -> Iterator[str]:
        return iter(sorted(super().__iter__()))


def _sort_sets(python_value: Any, json_value: Any) -> Any:
    """Sort each list in `json_value` that is a set in `python_value`, if its order depends on string hashes."""
    if isinstance(python_value, set | frozenset) and isinstance(json_value, list):
        return sorted(json_value, key=json.dumps) if '"' in json.dumps(json_value) else json_value
    if isinstance(python_value, dict) and isinstance(json_value, dict):
        return dict(zip(json_value, map(_sort_sets, python_value.values(), json_value.values()), strict=True))
    if isinstance(python_value, list | tuple) and isinstance(json_value, list):
        return list(map(_sort_sets, python_value, json_value))
    return json_value
