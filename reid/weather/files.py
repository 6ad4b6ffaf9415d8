"""Load a user's `WeatherTransform` from a Python file."""

import re
from collections.abc import Iterable
from pathlib import Path

from reid.errors import UserError
from reid.storage.source_bundle import SourceBundle
from reid.utils.config import resolve_user_path
from reid.utils.import_graph import read_source
from reid.weather.names import CLEAN, KIND_PATTERN, KIND_RULE, MIXED, match_weather_file
from reid.weather.registry import WEATHERS
from reid.weather.transform import WeatherTransform
from reid.weather.validation import validate_transform

_validated_sources: dict[Path, SourceBundle] = {}  # A sweep resolves the same path once per grid point.


def get_file_kind(source: SourceBundle) -> str:
    """Return the name that results use for the weather in `source`: `glare` for Glare.py."""
    return source.name.lower()


def get_file_id(source: SourceBundle) -> str:
    """Return `KIND-FINGERPRINT`, the name under which a workspace stores `source`."""
    return f"{get_file_kind(source)}-{source.fingerprint}"


def resolve_weather(text: str, base_directory: Path) -> tuple[str, SourceBundle | None]:
    """Convert `dir/glare.py:4` to the name `glare:4` and its validated source. Other names have no source."""
    if not (match := match_weather_file(text)):
        return text, None
    source = _read_weather_file(resolve_user_path(match["path"], base_directory).absolute())
    kind = get_file_kind(source)
    return f"{kind}:{match['severity']}" if match["severity"] else kind, source


def validate_distinct_sources(sources: Iterable[SourceBundle]) -> None:
    """Raise `UserError` if two of `sources` have the same name in results but different code."""
    first_by_kind: dict[str, SourceBundle] = {}
    for source in sources:
        first = first_by_kind.setdefault(get_file_kind(source), source)
        if first.fingerprint != source.fingerprint:
            raise UserError(
                f"Results would call both {first.origins[first.filename]} and {source.origins[source.filename]} "
                f"'{get_file_kind(source)}'. Rename one."
            )


def _read_weather_file(file: Path) -> SourceBundle:
    if (source := _validated_sources.get(file)) and _is_unmodified(source):
        return source
    kind = file.stem.lower()
    if kind in (CLEAN, MIXED, *WEATHERS):
        raise UserError(f"Results would call {file} '{kind}', which is a built-in weather. Rename the file.")
    if not re.fullmatch(KIND_PATTERN, kind):
        raise UserError(f"Results name a weather after its file, so the stem of {file} must have {KIND_RULE}.")
    source = SourceBundle.read(file)
    validate_transform(source.find_subclass(WeatherTransform))
    _validated_sources[file] = source
    return source


def _is_unmodified(source: SourceBundle) -> bool:
    texts = {Path(source.origins[path]): text for path, text in (*source.modules, (source.filename, source.source))}
    return all(file.is_file() and read_source(file) == text for file, text in texts.items())
