"""A weather condition: everything besides the clean image that determines the weathered pixels."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from reid.storage.source_bundle import SourceBundle
from reid.weather.files import get_file_kind, resolve_weather
from reid.weather.names import (
    CLEAN,
    MIXED,
    DepthSource,
    Illumination,
    normalize_weather,
    split_weather,
    validate_kind,
)
from reid.weather.registry import WEATHERS
from reid.weather.transform import WeatherTransform

VERSION = 1  # Increment when the pixels of any weather change.


@dataclass(frozen=True)
class WeatherCondition:
    weather: str = CLEAN
    depth: DepthSource = "dpt"
    seed: int = 0
    illumination: Illumination = "luminance"
    copy: str | None = None  # The fingerprint of imported images that replace generated ones.
    mix: tuple[str, ...] = ()  # The weathers that `mixed` samples from.
    sources: tuple[SourceBundle, ...] = ()  # The code of the user-defined weathers in `weather` or `mix`.

    @classmethod
    def parse(cls, text: str, depth: DepthSource, seed: int, illumination: Illumination) -> Self:
        """Build the condition for a built-in weather's name, or for a path relative to the working directory."""
        validate_kind(text := normalize_weather(text))
        name, source = resolve_weather(text, Path())
        return cls(name, depth, seed, illumination, sources=(source,) if source else ())

    @property
    def is_generated(self) -> bool:
        """Whether its images are generated once and stored as shards."""
        return self.weather not in (CLEAN, MIXED) and not self.copy

    @cached_property
    def uses_scene(self) -> bool:
        """Whether `depth` and `illumination` affect its pixels."""
        names = [] if self.copy else [name for name in self.mix or [self.weather] if name != CLEAN]
        return any(self.get_transform_class(name).requires_depth for name in names)

    @property
    def needs_dpt(self) -> bool:
        return self.uses_scene and self.depth == "dpt"

    @property
    def uses_lime(self) -> bool:
        return self.uses_scene and self.illumination == "lime"

    @cached_property
    def key(self) -> str:
        """A directory name that identifies the pixels. Settings that do not affect them are left out."""
        if self.copy:
            return f"{self.weather.replace(':', '')}-imported-{self.copy}"
        if self.weather == CLEAN:
            return CLEAN
        parts = [MIXED] if self.mix else []
        for kind, severity in map(split_weather, self.mix or [self.weather]):
            parts.append(f"{kind}{severity or ''}")
            if source := self._find_source(kind):
                parts.append(source.fingerprint)
        if self.uses_scene:
            parts.append(self.depth)
        if self.uses_lime:
            parts.append("lime")
        if not self.mix:
            parts.append(f"seed{self.seed}")
        return "-".join([*parts, f"v{VERSION}"])

    def get_transform_class(self, name: str) -> type[WeatherTransform]:
        """Return the class that implements `name`, which is `weather` or an entry of `mix` at any severity."""
        kind, severity = split_weather(name)
        if source := self._find_source(kind):
            return source.find_subclass(WeatherTransform)
        validate_kind(name)
        return WEATHERS[kind].load_class(published=severity is None)

    def _find_source(self, kind: str) -> SourceBundle | None:
        return next((source for source in self.sources if get_file_kind(source) == kind), None)
