"""The settings that select a trial's data, independently of its method."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PrivateAttr, StringConstraints, field_validator

from reid.data.dataset import SYNTHETIC, Dataset, DatasetNotFoundError
from reid.errors import UserError
from reid.ingest.synthetic import SyntheticSize, open_synthetic
from reid.storage.source_bundle import SourceBundle
from reid.storage.workspace import Workspace
from reid.utils.config import Name, OneOrMore, Settings
from reid.weather.conditions import WeatherCondition
from reid.weather.files import get_file_id, get_file_kind, resolve_weather, validate_distinct_sources
from reid.weather.names import (
    CLEAN,
    KIND_PATTERN,
    MIXED,
    DepthSource,
    Illumination,
    TrainingWeather,
    WeatherName,
    match_weather_file,
    split_weather,
    validate_kind,
)
from reid.weather.registry import WEATHERS

Seed = Annotated[int, Field(ge=0, lt=2**32)]
IdentityCount = Annotated[int, Field(ge=2, le=100_000)]
WeatherFileId = Annotated[str, StringConstraints(pattern=rf"^{KIND_PATTERN}-[0-9a-f]{{12}}$")]  # KIND-FINGERPRINT


class DataConfig(Settings):
    dataset: Name
    weather: TrainingWeather = CLEAN
    seed: Seed = 0
    depth: DepthSource = "dpt"
    illumination: Illumination = "luminance"
    mix: Annotated[tuple[WeatherName, ...], OneOrMore] = (CLEAN, "fog", "rain")
    weather_seed: Seed = 0
    ready_made: bool = True
    validation: NonNegativeFloat = 0
    synthetic_identities: IdentityCount = SyntheticSize().train_identities
    synthetic_test_identities: IdentityCount = SyntheticSize().test_identities
    synthetic_images: Annotated[int, Field(ge=2, le=64)] = SyntheticSize().images
    # Set by `resolve`. A stored config finds the code of its user-defined weathers in the workspace by these ids.
    weather_files: tuple[WeatherFileId, ...] = Field((), exclude_if=lambda file_ids: not file_ids)

    _base_directory: Path = PrivateAttr(Path())
    _sources: tuple[SourceBundle, ...] = PrivateAttr(())

    @field_validator("mix")
    @classmethod
    def _validate_mix(cls, mix: tuple[str, ...]) -> tuple[str, ...]:
        if not set(mix) - {CLEAN}:
            raise ValueError("must list a weather besides clean, as in [clean, fog, rain].")
        return mix

    @classmethod
    def resolve(cls, values: Mapping[str, Any], base_directory: Path) -> Self:
        """Parse `values`, and replace each path in `weather` and `mix` with its name: `glare.py:4` with `glare:4`.

        Relative paths, including those passed to `get_condition` later, are resolved against `base_directory`.
        """
        config = cls.parse(values, "Settings")
        resolved = [resolve_weather(text, base_directory) for text in (config.weather, *config.mix)]
        if sources := tuple(source for _, source in resolved if source):
            validate_distinct_sources(sources)
            weather, *mix = (name for name, _ in resolved)
            file_ids = tuple(sorted(set(map(get_file_id, sources))))
            config = config.model_copy(update={"weather": weather, "mix": tuple(mix), "weather_files": file_ids})
        config._base_directory, config._sources = base_directory, sources
        for name in config.mix:
            validate_kind(name, config._get_file_ids())
        return config

    @property
    def weather_sources(self) -> tuple[SourceBundle, ...]:
        """The user-defined weathers that `resolve` read."""
        return self._sources

    @property
    def test_weathers(self) -> list[str]:
        """The default evaluation weathers."""
        return [CLEAN, *self.mix] if self.weather == MIXED else [self.weather]

    @property
    def synthetic_size(self) -> SyntheticSize:
        return SyntheticSize(self.synthetic_identities, self.synthetic_test_identities, self.synthetic_images)

    def with_weather_files(self, file_ids: Iterable[str]) -> Self:
        """Return a copy that also knows the stored weathers `file_ids` by name. Its own files have priority."""
        return self.model_copy(update={"weather_files": tuple(dict.fromkeys([*file_ids, *self.weather_files]))})

    def validate_weathers(self, test_weathers: Iterable[str]) -> None:
        """Raise `UserError` unless `weather` and `test_weathers` are built in or files, as opposed to copies."""
        for name in (self.weather, *test_weathers):
            validate_kind(name, self._get_file_ids())

    def needs_dpt(self, test_weathers: Iterable[str]) -> bool:
        """Whether generating `weather` or any of `test_weathers` needs DPT depth. Other names are imported copies."""
        known_kinds = {MIXED, *WEATHERS, *self._get_file_ids()}
        return any(
            self.get_generated_condition(name).needs_dpt
            for name in {self.weather, *test_weathers}
            if match_weather_file(name) or split_weather(name)[0] in known_kinds
        )

    def get_condition(self, weather: str, dataset: Dataset) -> WeatherCondition:
        """Return the condition for `weather`, a name or a path. With `ready_made`, an imported copy has priority."""
        copies, kind = dataset.record.copies, weather.partition(":")[0]
        if weather in copies and kind not in self._get_file_ids():
            if self.ready_made:
                return WeatherCondition(weather, copy=copies[weather].fingerprint)
            copies = {}
        validate_kind(weather, self._get_file_ids(), copy_names=copies)
        condition = self.get_generated_condition(weather, dataset.workspace)
        if condition.sources and condition.weather in copies:
            raise UserError(
                f"'{condition.weather}' is both a weather file and an imported copy of '{dataset.label}'. Rename the "
                "file."
            )
        return condition

    def get_generated_condition(self, weather: str, workspace: Workspace | None = None) -> WeatherCondition:
        """Like `get_condition`, but ignoring imported copies. A stored config needs the `workspace` of its files."""
        if weather == CLEAN:
            return WeatherCondition()
        names, sources = self._resolve_weathers(self.mix if weather == MIXED else [weather], workspace)
        if weather == MIXED:
            mix = tuple(sorted(names))
            return WeatherCondition(MIXED, self.depth, illumination=self.illumination, mix=mix, sources=sources)
        return WeatherCondition(names[0], self.depth, self.weather_seed, self.illumination, sources=sources)

    def _resolve_weathers(
        self, texts: Iterable[str], workspace: Workspace | None
    ) -> tuple[list[str], tuple[SourceBundle, ...]]:
        names, sources, file_ids = [], {}, self._get_file_ids()
        for text in texts:
            name, source = resolve_weather(text, self._base_directory)
            kind = split_weather(name)[0]
            if source or kind in file_ids:
                sources[kind] = source or self._load_source(kind, file_ids[kind], workspace)
            else:
                validate_kind(name, file_ids)
            names.append(name)
        return names, tuple(sources[kind] for kind in sorted(sources))

    def _get_file_ids(self) -> dict[str, str]:
        """Return `weather_files` by kind."""
        return {file_id.rpartition("-")[0]: file_id for file_id in self.weather_files}

    def _load_source(self, kind: str, file_id: str, workspace: Workspace | None) -> SourceBundle:
        source = next((source for source in self._sources if get_file_kind(source) == kind), None)
        if source is None and workspace is not None:
            source = SourceBundle.load(workspace.weathers_directory / file_id)
        if source is None:
            raise UserError(f"The code of the weather '{kind}' is not in this workspace. Pass its path, as {kind}.py.")
        return source


def store_weather_sources(workspace: Workspace, sources: Iterable[SourceBundle]) -> None:
    """Copy the code of user-defined weathers to `workspace`, so that trials outlive the user's files."""
    for file_id, source in {get_file_id(source): source for source in sources}.items():
        directory = workspace.weathers_directory / file_id
        if SourceBundle.load(directory) is None:
            source.save(directory)


def split_settings(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `values` into `(data_settings, method_settings)`. Fields of `DataConfig` go in the first."""
    data_settings = {key: value for key, value in values.items() if key in DataConfig.model_fields}
    return data_settings, {key: value for key, value in values.items() if key not in data_settings}


class DatasetCache:
    """Opens each dataset of a workspace once per validation fraction."""

    def __init__(self, workspace: Workspace, generate_synthetic: bool = True) -> None:
        self.workspace, self._generate_synthetic = workspace, generate_synthetic
        self._datasets: dict[tuple[str, float, bool], Dataset | DatasetNotFoundError] = {}

    def open(self, name: str, config: DataConfig) -> Dataset:
        """Open the dataset `name`. `config.validation` applies only if it is `config.dataset`."""
        stored_name = config.synthetic_size.name if name == SYNTHETIC else name
        validation = config.validation if name == config.dataset else 0
        key = (stored_name, validation, name == config.dataset)
        if key not in self._datasets:
            try:
                if name == SYNTHETIC:
                    dataset = open_synthetic(self.workspace, config.synthetic_size, generate=self._generate_synthetic)
                else:
                    dataset = Dataset.open(self.workspace, stored_name)
                if name == config.dataset:
                    dataset.validate_no_overlap()
                self._datasets[key] = dataset.with_validation(validation) if validation else dataset
            except DatasetNotFoundError as error:
                self._datasets[key] = error
        if isinstance(result := self._datasets[key], DatasetNotFoundError):
            raise DatasetNotFoundError(name, str(result))
        return result
