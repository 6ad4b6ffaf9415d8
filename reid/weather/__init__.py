"""Weather transforms: tensors in, tensors out. The result is a pure function of image, condition and seed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reid.weather.camera import Motion, Night
    from reid.weather.fog import Fog
    from reid.weather.rain import Rain
    from reid.weather.snow import Snow
    from reid.weather.transform import WeatherContext, WeatherTransform

__all__ = ["Fog", "Motion", "Night", "Rain", "Snow", "WeatherContext", "WeatherTransform"]


def __getattr__(name: str) -> Any:
    """Import the classes on first use, so that `reid.weather.names` can be imported without PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'reid.weather' has no attribute '{name}'")
    from reid.weather.registry import WEATHERS

    if entry := WEATHERS.get(name.lower()):
        return entry.load_class(published=False)
    return getattr(import_module("reid.weather.transform"), name)
