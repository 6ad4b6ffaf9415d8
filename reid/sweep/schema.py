"""The JSON schema of sweep files, for editors."""

from collections.abc import Sequence
from typing import Any

from reid.methods.onnx_model import OnnxModel
from reid.methods.recipe import LIMITS, Recipe
from reid.methods.registry import METHODS
from reid.sweep.config import SweepConfig, Variant
from reid.trial.data_config import DataConfig
from reid.utils.config import Settings
from reid.weather.names import CLEAN, MIXED, SEVERITIES
from reid.weather.registry import WEATHERS

type Schema = dict[str, Any]


def _allow_list(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _create_reference(path: str) -> Schema:
    return {"$ref": f"#/$defs/{path}"}


def _drop_titles_and_defaults(schema: Any) -> Any:
    """Defaults differ between methods, and pydantic's titles only repeat the key."""
    if isinstance(schema, list):
        return [_drop_titles_and_defaults(item) for item in schema]
    if isinstance(schema, dict):
        return {key: _drop_titles_and_defaults(item) for key, item in schema.items() if key not in ("title", "default")}
    return schema


def _build_weather_schema(copy_names: Sequence[str]) -> Schema:
    names = [CLEAN, *WEATHERS, *(f"{kind}:{severity}" for kind in WEATHERS for severity in SEVERITIES), *copy_names]
    return {"anyOf": [{"enum": list(dict.fromkeys(names))}, {"type": "string", "pattern": r"\.py(:\d+)?$"}]}


def _build_setting_schemas() -> Schema:
    """Return the schema of each setting of `DataConfig`, of the built-in methods and of ONNX models, by name."""
    onnx_settings = OnnxModel.Settings.model_json_schema()["properties"]
    settings: Schema = {key: onnx_settings[key] for key in ("mean", "std", "pixel_range", "channels", "layout")}
    # `Recipe` is last, since a method can narrow the type of one of its fields.
    models: list[type[Settings]] = [DataConfig, *(method.Settings for method in METHODS.values()), Recipe]
    for model in models:
        settings |= model.model_json_schema()["properties"]
    del settings["weather_files"]  # Derived from `weather` and `mix`.
    for key, (low, high) in LIMITS.items():
        settings[key] = settings[key] | {"minimum": low} | ({"maximum": high} if high else {})
    return settings | {
        "method": {"anyOf": [{"enum": list(METHODS)}, {"type": "string", "pattern": r"\.py$"}]},
        "weather": {"anyOf": [_create_reference("Weather"), {"const": MIXED}]},
        "mix": _allow_list(_create_reference("Weather")),
    }


def build_sweep_schema(copy_names: Sequence[str] = ()) -> Schema:
    """Build the schema. It allows settings that it does not list, since a user's method defines its own.

    `copy_names` are the names of imported weather copies, which are valid wherever a weather is.
    """
    settings = _build_setting_schemas()
    axes = {key: _allow_list(_create_reference(f"Settings/properties/{key}")) for key in settings}
    variant = Variant.model_json_schema()
    variant["properties"] |= {
        "method": settings["method"],
        "set": _create_reference("Settings"),
        "grid": {"type": "object", "properties": axes | {"method": False}},
    }
    schema: Schema = SweepConfig.model_json_schema()
    schema |= {"$schema": "https://json-schema.org/draft/2020-12/schema", "required": []}
    schema["$defs"] |= variant.pop("$defs") | {
        "Weather": _build_weather_schema(copy_names),
        "Settings": {"type": "object", "properties": settings},
        "Variant": variant,
    }
    methods = _allow_list({"anyOf": [settings["method"], _create_reference("Variant")]})
    schema["properties"] |= {
        "set": _create_reference("Settings"),
        "grid": {"type": "object", "properties": axes | {"method": methods}},
    }
    schema["$defs"]["EvaluationConfig"]["properties"] |= {
        **dict.fromkeys(("weather", "gallery_weather"), _allow_list(_create_reference("Weather"))),
        **dict.fromkeys(("datasets", "splits"), _allow_list({"type": ["string", "integer"]})),
    }
    return _drop_titles_and_defaults(schema)
