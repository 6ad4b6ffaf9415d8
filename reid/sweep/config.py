"""Parse a sweep file, and expand its grid into trial configurations."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

import reid
from reid.errors import UserError, format_truncated_list
from reid.execution.resources import ResourceConfig
from reid.methods.onnx_model import ONNX_METHOD, resolve_onnx_settings
from reid.methods.registry import MethodCode
from reid.storage.source_bundle import SourceBundle
from reid.sweep.file_paths import map_file_paths
from reid.sweep.search.config import SearchRange, SearchSettings, SearchSpace
from reid.sweep_results.columns import DERIVED_COLUMNS, RESULT_COLUMNS
from reid.sweep_results.sweep_record import derive_sweep_name
from reid.trial.config import TrialConfig, resolve_data_config
from reid.trial.data_config import DataConfig, split_settings
from reid.trial.task import EvaluationConfig
from reid.utils.config import Name, OneOrMore, Settings, resolve_user_path
from reid.utils.yaml_loader import load_yaml_file
from reid.weather.files import resolve_weather, validate_distinct_sources

MAX_TRIALS = 100_000
MAIN_AXES = ("dataset", "method", "weather", "seed")

type Grid = dict[str, list[Any]]
EmptyIfNull = BeforeValidator(lambda value: {} if value is None else value)
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Variant(Settings):
    """An entry of `grid.method`. Its `set`, `grid` and `space` take precedence over those of the sweep."""

    name: Name
    method: str | None = None
    model: str | None = None  # An ONNX file, which is scored without training.
    label: Label | None = None  # Shown in tables in place of `name`.
    set: Annotated[dict[str, Any], EmptyIfNull] = Field(default_factory=dict)
    grid: Annotated[dict[str, Annotated[list[Any], OneOrMore]], EmptyIfNull] = Field(default_factory=dict)
    space: Annotated[dict[str, SearchRange], EmptyIfNull] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _require_method_or_model(self) -> Self:
        if (self.method is None) == (self.model is None):
            raise ValueError("must have either `method` (to train) or `model` (an ONNX file), but not both.")
        return self


class SweepConfig(Settings):
    name: Name
    grid: dict[str, Annotated[list[Any], OneOrMore]] = Field(default_factory=dict)
    set: dict[str, Any] = Field(default_factory=dict)
    evaluate: EvaluationConfig = EvaluationConfig()
    resources: ResourceConfig = ResourceConfig()
    search: SearchSettings | None = None

    @field_validator("grid", "set", "evaluate", "resources", mode="before")
    @classmethod
    def _default_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value


@dataclass(frozen=True)
class GridPoint:
    axes: dict[str, Any]  # The main axes, then all others. None where the point's variant does not vary the setting.
    config: TrialConfig


@dataclass(frozen=True)
class Sweep:
    config: SweepConfig
    base_directory: Path  # Relative paths are resolved against it.
    is_overridden: bool = False  # Whether `--set` changed the trials or their evaluations.
    path: Path | None = None  # None if the sweep came from a mapping.
    replaces_record: bool = False  # Whether `--replace` lets this launch discard the stored record of its name.

    @classmethod
    def read(cls, file_or_name: str, overrides: Mapping[str, Any]) -> Self:
        """Load a sweep file, or the shipped sweep of that name, and apply the `--set` values in `overrides`."""
        path = _find_sweep_file(file_or_name)
        content = load_yaml_file(path)
        if not isinstance(content, dict):
            raise UserError(f"{path} is not a sweep file: it needs a `grid:` with `dataset` and `method`.")
        sweep = cls.from_mapping({"name": derive_sweep_name(path)} | content, overrides, path.parent, str(path))
        return replace(sweep, path=path)

    @classmethod
    def from_mapping(
        cls, content: dict[str, Any], overrides: Mapping[str, Any], base_directory: Path, source: str
    ) -> Self:
        """Validate a sweep file's `content`. `source` names it in error messages."""
        config = SweepConfig.parse(content, source)
        if overrides:
            config = SweepConfig.parse(_apply_overrides(config.model_dump(exclude_unset=True), overrides), "--set")
        _validate_grid(config.grid, config.set, source)
        is_overridden = any(key.partition(".")[0] not in ("name", "resources") for key in overrides)
        return cls(config, base_directory, is_overridden)

    @cached_property
    def variants(self) -> dict[str, tuple[Variant, MethodCode]]:
        """The entries of `grid.method` by name, each with its method's code."""
        entries = self.config.grid.get("method") or ([self.config.set["method"]] if "method" in self.config.set else [])
        if not entries:
            raise UserError("The sweep names no method. Add one under grid, such as `method: [baseline, adasp]`.")
        variants: dict[str, tuple[Variant, MethodCode]] = {}
        for entry in entries:
            if isinstance(entry, str):
                code = MethodCode.find(entry, self.base_directory)
                variant = Variant(name=code.name, method=entry)
            else:
                variant = Variant.parse(entry, "A method's variant")
                code = (
                    MethodCode(ONNX_METHOD)
                    if variant.method is None
                    else MethodCode.find(variant.method, self.base_directory)
                )
            self._validate_variant(variant, code)
            first, first_code = variants.setdefault(variant.name, (variant, code))
            if (first.model_dump(exclude={"method"}), first_code) != (variant.model_dump(exclude={"method"}), code):
                raise UserError(f"Two different methods are named '{variant.name}'. Give each variant its own name.")
        return variants

    @property
    def labels(self) -> dict[str, str]:
        """The display label of each variant that has one, by name."""
        return {name: variant.label for name, (variant, _) in self.variants.items() if variant.label}

    def get_grid(self, variant: Variant) -> Grid:
        """Return the axes over which `variant` runs, without `method`."""
        return {
            key: values
            for key, values in (self._select_inherited(self.config.grid, variant) | variant.grid).items()
            if key != "method"
        }

    def get_search_space(self, variant: Variant) -> SearchSpace:
        return self.config.search.space | variant.space if self.config.search else {}

    def get_extra_axes(self, variant: Variant) -> list[str]:
        """Return the names of the settings that `variant` varies, without the main axes."""
        return [key for key in self.get_grid(variant) | self.get_search_space(variant) if key not in MAIN_AXES]

    def expand_grid(self) -> list[GridPoint]:
        """Return all grid points, ordered by dataset, then by method, then by the other axes."""
        grids = [self.get_grid(variant) for variant, _ in self.variants.values()]
        _validate_trial_count(grids)
        points = [point for name in self.variants for point in self.expand_variant(name)]
        training_sources = [source for point in points for source in point.config.data.weather_sources]
        validate_distinct_sources([*self.resolve_evaluation_weathers()[1], *training_sources])
        datasets = list(dict.fromkeys(point.axes["dataset"] for point in points))
        return sorted(points, key=lambda point: datasets.index(point.axes["dataset"]))

    def resolve_evaluation_weathers(self) -> tuple[EvaluationConfig, list[SourceBundle]]:
        """Return `evaluate` with each weather file's path replaced by its name, and the code of those files."""
        evaluate, sources = self.config.evaluate, []
        for key in sorted({"weather", "gallery_weather"} & evaluate.model_fields_set):
            resolved = [resolve_weather(text, self.base_directory) for text in getattr(evaluate, key)]
            evaluate = evaluate.model_copy(update={key: [name for name, _ in resolved]})
            sources += [source for _, source in resolved if source]
        return evaluate, sources

    def expand_variant(self, name: str, proposal: Mapping[str, Any] | None = None) -> list[GridPoint]:
        """Return the grid points of the variant `name`. `proposal` has a value for each searched setting."""
        variant, code = self.variants[name]
        grid = self.get_grid(variant) | {key: [value] for key, value in (proposal or {}).items()}
        _validate_trial_count([grid])
        shared = {
            key: value for key, value in self._select_inherited(self.config.set, variant).items() if key != "method"
        }
        extra_axes = [key for key in grid if key not in MAIN_AXES]
        data_axes, method_axes = split_settings(grid)
        # Each combination of data axes, and each of method axes, is resolved once. Keys are indices into the axes.
        data_configs: dict[tuple[int, ...], DataConfig] = {}
        method_configs: dict[tuple[int, ...], TrialConfig] = {}
        points = []
        for indices in product(*(range(len(values)) for values in grid.values())):
            index_by_axis = dict(zip(grid, indices, strict=True))
            data_key, method_key = (tuple(index_by_axis[key] for key in axes) for axes in (data_axes, method_axes))
            values = shared | {key: grid[key][index] for key, index in index_by_axis.items()} | variant.set
            if method_key not in method_configs:
                method_configs[method_key] = self._resolve_point(name, values)
            if data_key not in data_configs:
                data_configs[data_key] = resolve_data_config(code, split_settings(values)[0], self.base_directory)
            config = method_configs[method_key].with_data(data_configs[data_key])
            data, settings = config.data, config.settings if extra_axes else {}
            axes = {"dataset": data.dataset, "method": name, "weather": data.weather, "seed": data.seed}
            points.append(GridPoint(axes | self._empty_axes | {key: settings[key] for key in extra_axes}, config))
        return points

    def _resolve_point(self, name: str, values: dict[str, Any]) -> TrialConfig:
        variant, code = self.variants[name]
        if variant.model is not None:
            data_values, model_values = split_settings(values)
            model_file = resolve_user_path(variant.model, self.base_directory)
            values = data_values | resolve_onnx_settings(model_file, model_values)
        return TrialConfig.resolve(code, values, self.base_directory)

    @cached_property
    def _empty_axes(self) -> dict[str, None]:
        """All variants' extra axes. Every grid point has each of them, so that results form one table."""
        return dict.fromkeys(key for variant, _ in self.variants.values() for key in self.get_extra_axes(variant))

    def _select_inherited[Value](self, section: dict[str, Value], variant: Variant) -> dict[str, Value]:
        """Return the entries of the sweep's `grid` or `set` that apply to `variant`.

        A `model` inherits only what selects test images. One copy per seed would report a seed variance of zero.
        """
        if variant.model is None:
            return section
        training_only = {"seed", "weather"} if self.config.evaluate.weather else {"seed"}
        return {key: value for key, value in split_settings(section)[0].items() if key not in training_only}

    def _validate_variant(self, variant: Variant, code: MethodCode) -> None:
        source = f"The variant '{variant.name}'"
        _validate_grid(variant.grid, variant.set, source)
        if "method" in variant.grid:
            raise UserError(f"{source} has `method` in its grid. List each method as a variant of its own.")
        if variant.space and not self.config.search:
            raise UserError(f"{source} has a `space`, but the sweep has no `search:` section with a budget.")
        if variant.model is not None and (self.config.search or "seed" in variant.grid):
            raise UserError(f"{source} is already trained, so it cannot take part in a search or have seeds.")
        own_settings = code.method.Settings.model_fields.keys()
        reserved = own_settings & RESULT_COLUMNS | own_settings & DERIVED_COLUMNS & {*self.get_extra_axes(variant)}
        if reserved:
            raise UserError(
                f"{code.name} has a setting with the name of a result column: "
                f"{format_truncated_list(sorted(reserved))}. Rename it in the method's Settings."
            )


def _validate_grid(grid: Grid, fixed_settings: Mapping[str, Any], source: str) -> None:
    if duplicates := [key for key in grid if key in fixed_settings]:
        raise UserError(f"{source} gives {format_truncated_list(duplicates)} under both grid and set. Keep one.")
    if empty_axes := [key for key, values in grid.items() if values in ([], [None])]:
        raise UserError(f"{source}: grid.{empty_axes[0]} has no values.")


def _validate_trial_count(grids: Iterable[Grid]) -> None:
    sized_grids = [(math.prod(map(len, grid.values())), grid) for grid in grids]
    if (trial_count := sum(size for size, _ in sized_grids)) > MAX_TRIALS:
        _, largest = max(sized_grids, key=lambda pair: pair[0])
        axis_sizes = " x ".join(f"{len(values):,} {key}" for key, values in largest.items())
        raise UserError(
            f"The grid has {trial_count:,} trials (up to {axis_sizes} per method), over the limit of {MAX_TRIALS:,}."
        )


def _apply_overrides(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`seed=[0,1]` replaces an axis, `evaluate.rerank=true` sets a key of a section, and other keys go under `set`."""
    grid, shared = content.setdefault("grid", {}), content.setdefault("set", {})
    for key, typed_value in overrides.items():
        section, dot, inner_key = key.partition(".")
        # A path on the command line is relative to the working directory, not to the sweep file.
        value = map_file_paths(typed_value, Path(), lambda path: str(path.absolute()), key.rpartition(".")[2])
        if key == "name":
            content[key] = value
        elif dot and section in ("evaluate", "resources", "search"):
            content[section] = (content.get(section) or {}) | {inner_key: value}
        elif section == "grid" or key in grid or (key in MAIN_AXES and isinstance(value, list)):
            grid[inner_key or key] = value
            shared.pop(inner_key or key, None)
        else:
            shared[key] = value
    return content


def _find_sweep_file(file_or_name: str) -> Path:
    path = Path(file_or_name).expanduser()
    if path.is_file():
        return path
    package_directory = Path(reid.__file__).parent
    directory = package_directory / "sweeps"  # In a wheel. A checkout has it beside the package.
    if not directory.is_dir():
        directory = package_directory.parent / "sweeps"
    shipped = {file.stem: file for file in sorted(directory.glob("*.yaml"))}
    if file_or_name not in shipped:
        raise UserError(
            f"'{file_or_name}' is neither a file nor one of the shipped sweeps: {format_truncated_list(shipped)}."
        )
    return shipped[file_or_name]
