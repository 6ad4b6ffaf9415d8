"""The validated settings of a trial, and the trial itself: those settings applied to a dataset."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from reid.data.dataset import Dataset
from reid.errors import UserError, format_truncated_list, format_unknown_name
from reid.methods import Method, Recipe, TrainingSetInfo
from reid.methods.build import build_method
from reid.methods.registry import METHODS, MethodCode
from reid.models.backbone import Backbone
from reid.models.view_parser import ParserSettings
from reid.storage.downloads import Download
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.training import trainer
from reid.training.loader import TrainingSet
from reid.trial.content_files import CONTENT_HASH_PREFIX, copy_verified, get_content_name
from reid.trial.data_config import DataConfig, split_settings, store_weather_sources
from reid.trial.identity import TrialIdentity, drop_default_severity, resolve_identity
from reid.trial.sources import save_trial_sources
from reid.trial.store import TrialRecord, TrialStore
from reid.utils.config import resolve_user_path
from reid.view_parsing.source import ParserSource, read_parser_record
from reid.weather.conditions import WeatherCondition

PATH_SETTINGS = ("method", "pretrained", "parser")


@dataclass(frozen=True)
class TrialConfig:
    """Validated settings. They can be resolved before the dataset is imported.

    Attributes:
        data: The dataset, weather and seed.
        code: The method.
        recipe_values: The method's settings as JSON values, which is how they are hashed, stored and pickled. Files
            are named by their content hash. Use `recipe` to read them.
        weights_file: The user's file for `pretrained`, if any.
        parser_file: The user's file for `parser`, if any.
    """

    data: DataConfig
    code: MethodCode
    recipe_values: dict[str, Any]
    weights_file: Path | None = None
    parser_file: Path | None = None

    @classmethod
    def resolve(cls, code: MethodCode, values: Mapping[str, Any], base_directory: Path) -> Self:
        """Validate `values`, the settings as the user typed them. Relative paths start from `base_directory`."""
        data_values, method_values = split_settings(values)
        _validate_setting_names(code, method_values)
        recipe = code.parse_recipe(method_values)
        recipe_values, weights_file, parser_file = recipe.to_json_values(), None, None
        if excluded := sorted(type(recipe).model_fields.keys() - recipe_values.keys()):
            raise UserError(f"{code.name}: {excluded[0]} has exclude=True, but a trial must store every setting.")
        if isinstance(recipe.pretrained, str):
            weights_file = resolve_user_path(recipe.pretrained, base_directory)
            if not weights_file.is_file():
                raise UserError(f"pretrained must be true, false or a weight file, but {weights_file} does not exist.")
            recipe_values["pretrained"] = get_content_name(weights_file)
        if isinstance(recipe, ParserSettings) and recipe.parser:
            parser_file = resolve_user_path(recipe.parser, base_directory)
            record = read_parser_record(parser_file)
            recipe_values |= ParserSettings(
                parser=get_content_name(parser_file), parser_width=record.width, parser_size=record.size
            ).model_dump()
        data = resolve_data_config(code, data_values, base_directory)
        return cls(data, code, recipe_values, weights_file, parser_file)

    def with_data(self, data: DataConfig) -> Self:
        """Return a copy for `data` that shares the parsed `recipe`."""
        config = replace(self, data=data)
        vars(config)["recipe"] = self.recipe
        return config

    @classmethod
    def from_record(cls, record: TrialRecord, code: MethodCode) -> Self:
        """Return the settings of a stored trial. Its weight and parser files are read from the workspace."""
        values = {key: value for key, value in record.recipe.items() if key in code.method.Settings.model_fields}
        return cls(DataConfig.parse(record.setup, record.id), code, code.parse_recipe(values).to_json_values())

    def __getstate__(self) -> dict[str, Any]:
        """Omit `recipe`. A user's `Settings` class cannot be unpickled before its file has run."""
        return {name: value for name, value in vars(self).items() if name != "recipe"}

    @cached_property
    def recipe(self) -> Recipe:
        """The method's settings, as an instance of its `Settings` class."""
        return self.code.parse_recipe(self.recipe_values)

    @property
    def total_epochs(self) -> int:
        return self.recipe.total_epochs

    @property
    def settings(self) -> dict[str, Any]:
        """All settings as JSON values."""
        return self.data.model_dump(mode="json") | self.recipe_values

    def get_download(self) -> Download | None:
        """Return the pretrained weights that building the method downloads, if any."""
        return self.code.method.download(self.recipe) if self.recipe.pretrained is True else None

    def get_stored_weights_path(self, workspace: Workspace) -> StoragePath:
        """Return the path of the copy of `weights_file` in `workspace`."""
        return workspace.weights_directory / str(self.recipe.pretrained).removeprefix(CONTENT_HASH_PREFIX)

    def build_method(
        self, training_set: TrainingSetInfo, pretrained: bool = True, weights_file: Path | None = None
    ) -> Method:
        """Seed PyTorch and build the untrained method.

        Args:
            training_set: The sizes and label names to build it for.
            pretrained: False skips the pretrained weights, whatever the settings say.
            weights_file: A copy of `self.weights_file` to read instead of it.
        """
        overrides: dict[str, Any] = {}
        if not pretrained:
            overrides["pretrained"] = False
        elif weights_file or self.weights_file:
            overrides["pretrained"] = str(weights_file or self.weights_file)
        trainer.seed_torch(self.data.seed)
        method = build_method(self.code.method, self.code.parse_recipe(self.recipe_values | overrides), training_set)
        for module in method.modules():
            if isinstance(module, Backbone):
                module.validate_image_size()
        return method


def resolve_data_config(code: MethodCode, values: Mapping[str, Any], base_directory: Path) -> DataConfig:
    """Validate the data settings `values` for the method `code`, which may require one weather."""
    required_weather = code.method.weather
    data = DataConfig.resolve({"weather": required_weather, **values} if required_weather else values, base_directory)
    if required_weather and data.weather != required_weather:
        raise UserError(
            f"{code.name} trains in `weather: {required_weather}`, not in {data.weather}. In a sweep of other "
            f"weathers, make a variant: {{name: {code.name}, method: {code.name}, set: {{weather: "
            f"{required_weather}}}}}."
        )
    return data


def _validate_setting_names(code: MethodCode, values: Mapping[str, Any]) -> None:
    fields = code.method.Settings.model_fields
    if reserved := sorted(fields.keys() & {*DataConfig.model_fields, "method"}):
        raise UserError(
            f"{code.name} cannot define {format_truncated_list(reserved)}: every trial has a setting of that name."
        )
    key = next((key for key in values if key not in fields), None)
    if key is None:
        return
    owners = [name for name, method in METHODS.items() if key in method.Settings.model_fields]
    if owners:
        cause = f"'{key}' is a setting of {format_truncated_list(owners)}."
    else:
        cause = format_unknown_name("setting", key, [*fields, *DataConfig.model_fields])
    raise UserError(
        f"{code.name} has no such setting. {cause} To set it for one method of a sweep, make a variant: "
        f"{{name: NAME, method: {owners[0] if owners else 'METHOD'}, set: {{{key}: VALUE}}}}."
    )


@dataclass(frozen=True)
class Trial:
    """One training run: `config` applied to `dataset`."""

    config: TrialConfig
    dataset: Dataset = field(repr=False)

    @cached_property
    def condition(self) -> WeatherCondition:
        """The weather condition of the training images."""
        return self.config.data.get_condition(self.config.data.weather, self.dataset)

    @cached_property
    def parser(self) -> ParserSource | None:
        """The view parser that the method needs, if any."""
        values = self.config.recipe_values
        if not self.config.code.method.needs_parser(values):
            return None
        return ParserSource(self.dataset, ParserSettings(**{key: values[key] for key in ParserSettings.model_fields}))

    @cached_property
    def identity(self) -> TrialIdentity:
        """Resolved once, on the driver, and pickled with the trial."""
        return resolve_identity(self)

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def store(self) -> TrialStore:
        return TrialStore.from_id(self.dataset.workspace, self.id)

    def validate(self) -> None:
        """Raise `UserError` if the dataset lacks something that training needs."""
        config = self.config
        if self.parser:
            self.parser.check()
        identity_count, batch_identities = self.dataset.record.train_counts.identities, config.recipe.batch_identities
        if config.total_epochs and identity_count < batch_identities:
            raise UserError(
                f"{config.code.name} takes {batch_identities:,} identities for each batch, but '{config.data.dataset}' "
                f"has {identity_count:,} for training. Lower batch_identities, or add vehicles."
            )

    def store_files(self) -> None:
        """Copy the user's weight files into the workspace, where every node can read them and no edit changes them."""
        config = self.config
        if config.weights_file:
            target = config.get_stored_weights_path(self.dataset.workspace)
            copy_verified(config.weights_file, config.recipe_values["pretrained"], target)
        if config.parser_file and self.parser:
            copy_verified(config.parser_file, config.recipe_values["parser"], self.parser.file)

    def describe_training_set(self) -> TrainingSetInfo:
        dataset, condition = self.dataset, self.condition
        attribute_values = {
            name: dataset.list_attribute_values(name) for name in self.config.code.method.attribute_columns
        }
        return TrainingSetInfo(
            identity_count=max(1, dataset.record.train_counts.identities),  # A classifier needs at least one class.
            image_count=dataset.record.train_counts.images,
            cameras=tuple(dataset.index["camera"].take(dataset.train_rows).unique().to_pylist()),
            weathers=tuple(map(drop_default_severity, condition.mix or [condition.weather])),
            attributes={
                name: tuple(value for value in values if isinstance(value, str))
                for name, values in attribute_values.items()
            },
            dataset=dataset.label,
        )

    def build_training_set(self) -> TrainingSet:
        return TrainingSet.from_dataset(self.dataset, self.condition, self.config.code.method.attribute_columns)

    def build_method(self, pretrained: bool = True) -> Method:
        """Build the untrained method on the CPU. See `TrialConfig.build_method`."""
        weights_file = None
        if pretrained and isinstance(self.config.recipe.pretrained, str):
            stored_weights = self.config.get_stored_weights_path(self.dataset.workspace)
            weights_file = stored_weights.get_local_path() if stored_weights.exists() else None
        return self.config.build_method(self.describe_training_set(), pretrained, weights_file)

    def build_record(self) -> TrialRecord:
        config, dataset_record = self.config, self.dataset.record
        return TrialRecord(
            id=self.id,
            method=config.code.name,
            method_version=self.identity.method_version,
            own_method=config.code.bundle is not None,
            recipe=config.recipe_values,
            setup=config.data.model_dump(mode="json"),
            train_fingerprint=dataset_record.train_fingerprint,
            identities=dataset_record.train_counts.identities,
            images=dataset_record.train_counts.images,
            condition=self.condition.key,
            departures=self._find_departures(),
        )

    def save_record(self) -> None:
        """Write the user's source files and then trial.json, unless an earlier attempt has."""
        if not self.store.record_file.exists():
            if bundle := self.config.code.bundle:
                save_trial_sources(self.store, bundle)
            store_weather_sources(self.dataset.workspace, self.config.data.weather_sources)
            self.build_record().save(self.store.record_file)

    def _find_departures(self) -> dict[str, dict[str, Any]]:
        """Return the published and the used value of each setting that differs from its default."""
        fields = self.config.code.method.Settings.model_fields
        published = {key: json.loads(json.dumps(info.default, default=_encode_default)) for key, info in fields.items()}
        used = dict(self.config.recipe_values)
        if self.condition.uses_scene:
            published |= {"depth": "dpt", "illumination": "luminance"}
            used |= self.config.data.model_dump(include={"depth", "illumination"})
        return {key: {"published": published[key], "used": used[key]} for key in used if used[key] != published[key]}


def _encode_default(value: object) -> Any:
    """Encode a field's default that JSON cannot hold."""
    return sorted(value, key=str) if isinstance(value, set | frozenset) else None
