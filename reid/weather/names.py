"""Parse weather names: `fog`, `fog:4`, the path of a user's file such as `glare.py:4`, or an imported copy's name."""

import re
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from reid.errors import UserError, format_unknown_name
from reid.weather.registry import WEATHERS

CLEAN, MIXED = "clean", "mixed"
SEVERITIES = (1, 2, 3, 4, 5)
DEFAULT_SEVERITY = 3
KIND_PATTERN = r"[a-z0-9][a-z0-9_-]{0,39}"
KIND_RULE = "up to 40 letters, digits, '_' and '-'"


def split_weather(name: str) -> tuple[str, int | None]:
    """Return `(kind, severity)`. The severity is None for `clean`, `mixed` and the published fog and rain."""
    kind, _, severity = name.partition(":")
    if severity:
        return kind, int(severity)
    is_published = kind in WEATHERS and WEATHERS[kind].published_class
    return kind, None if is_published or kind in (CLEAN, MIXED) else DEFAULT_SEVERITY


def match_weather_file(text: str) -> re.Match[str] | None:
    """Match `PATH.py` or `PATH.py:SEVERITY`, with the groups `path` and `severity` (None if it is absent)."""
    return re.fullmatch(r"\s*(?P<path>.+\.py)\s*(:(?P<severity>[^/\\]*))?", text)


def normalize_weather(value: Any, special_names: tuple[str, ...] = ()) -> str:
    """Check the syntax of `value`, and return it without spaces and, unless it is a path, in lower case.

    `special_names` lists which of `clean` and `mixed` are allowed. Whether any other name exists depends on the
    dataset's imported copies, so `validate_kind` checks that separately.
    """
    if isinstance(value, dict) and len(value) == 1:  # YAML parses `fog: 4` as a mapping.
        value = "{}:{}".format(*next(iter(value.items())))
    if not isinstance(value, str | int):
        raise UserError(f"A weather is a name such as fog, fog:4 or glare.py, but got a {type(value).__name__}.")
    if match := match_weather_file(str(value)):
        kind, colon, severity = match["path"], match["severity"] is not None, (match["severity"] or "").strip()
    else:
        kind, separator, severity = (part.strip() for part in str(value).lower().partition(":"))
        colon = bool(separator)
        if kind == MIXED and MIXED not in special_names:
            raise UserError("mixed is only for training. Name each weather instead, such as fog or rain:4.")
        if not re.fullmatch(KIND_PATTERN, kind) or (kind == CLEAN and CLEAN not in special_names):
            raise UserError(format_unknown_name("weather", kind, [*special_names, *WEATHERS]))
    if colon and (kind in special_names or severity not in map(str, SEVERITIES)):
        raise UserError(f"'{value}' has no such severity. Weathers except clean and mixed take 1 to 5, as in fog:4.")
    return f"{kind}:{severity}" if colon else kind


def validate_kind(name: str, file_kinds: Collection[str] = (), copy_names: Collection[str] = ()) -> None:
    """Raise `UserError` unless `name` is a path, or its kind is built in or in `file_kinds`.

    `copy_names` are only listed in the error message.
    """
    kind, known_names = name.partition(":")[0], [CLEAN, *WEATHERS, *file_kinds]
    if kind != MIXED and kind not in known_names and not match_weather_file(name):
        raise UserError(
            f"{format_unknown_name('weather', name, [*known_names, *copy_names])} Your own weather is a path that ends "
            "in .py or, outside `mix` and with `ready_made: true`, a copy from `reid data import --weather NAME`."
        )


def parse_copy_name(text: str) -> str:
    """Validate and normalize the name of an imported weather copy: `name`, or `name:1` to `name:5`."""
    kind = text.lower().partition(":")[0].strip()
    if kind in (CLEAN, MIXED) or not re.fullmatch(KIND_PATTERN, kind):
        raise UserError(f"'{text}' is not a valid weather name. Use {KIND_RULE}, other than clean and mixed.")
    return normalize_weather(text)


def _validate_field(value: Any, special_names: tuple[str, ...]) -> str:
    try:
        return normalize_weather(value, special_names)
    except UserError as error:
        raise ValueError(str(error)) from None


WeatherName = Annotated[str, BeforeValidator(partial(_validate_field, special_names=(CLEAN,)))]
TrainingWeather = Annotated[str, BeforeValidator(partial(_validate_field, special_names=(CLEAN, MIXED)))]
_CaseInsensitive = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
DepthSource = Annotated[Literal["dpt", "ground"], _CaseInsensitive]
Illumination = Annotated[Literal["luminance", "lime"], _CaseInsensitive]
