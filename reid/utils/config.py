"""The base class of user settings, and validation of the names and paths that users give."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from reid.errors import UserError, format_unknown_name
from reid.utils.yaml_loader import parse_yaml

MAX_NAME_LENGTH = 64
MAX_REPORTED_ERRORS = 5
_SHORT_REPR = reprlib.Repr(maxlevel=2, maxstring=80)


def validate_name(name: str) -> str:
    """Return `name` if it is valid without escaping as a directory name, a table cell and an MLflow key."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name) > MAX_NAME_LENGTH or ".." in name:
        raise UserError(
            f"'{name}' cannot be a name. Use up to {MAX_NAME_LENGTH} letters, digits, '_', '-' and '.', and start "
            "with a letter or a digit."
        )
    return name


Name = Annotated[str, AfterValidator(validate_name)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Any, where: str) -> Self:
        """Validate `values`. Raises `UserError` with the prefix `where`, which names their source."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = [_format_validation_error(detail) for detail in error.errors()[:MAX_REPORTED_ERRORS]]
            raise UserError(f"{where}: {' '.join(messages)}") from None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields
        for key, value in values.items():
            if key not in fields:
                raise ValueError(format_unknown_name("key", str(key), fields))
            if isinstance(value, bool) and fields[key].annotation in (int, float):
                raise ValueError(f"{key} must be a number, not {str(value).lower()}.")
        return values


def _format_validation_error(detail: Mapping[str, Any]) -> str:
    key = ".".join(part for part in detail["loc"] if isinstance(part, str))
    if detail["type"] == "missing":
        return f"{key} is missing."
    if detail["type"] == "value_error":
        return (f"{key}: " if key else "") + str(detail["ctx"]["error"])
    rule = "should be 'key: value' lines" if detail["type"] in ("model_type", "dict_type") else detail["msg"]
    return f"{key or 'It'} {rule.removeprefix('Input ')}, but is {_SHORT_REPR.repr(detail['input'])}."


def format_value(value: Any) -> str:
    """Format a setting's value as YAML that `--set` accepts."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def resolve_user_path(text: str, base_directory: Path) -> Path:
    """Expand `~` and backslashes in `text`. A relative path is resolved against `base_directory`."""
    return base_directory / Path(text.replace("\\", "/")).expanduser()


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the `key=value` arguments of `--set`."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key.strip() and equals):
            raise UserError(f"--set takes key=value, such as --set epochs=10, but got '{assignment}'.")
        values[key.strip()] = parse_yaml(value, f"--set {key}")
    return values
