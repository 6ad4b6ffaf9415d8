"""The registry of built-in weathers. To add one, subclass `BuiltinWeather` and add an entry."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from reid.weather.builtin import BuiltinWeather


class WeatherEntry(NamedTuple):
    """Import paths of a weather's classes. They are resolved on demand, so listing weathers needs no PyTorch."""

    graded_class: str  # Implements severities 1 to 5.
    published_class: str | None = None  # Implements the weather paper's version, which the bare name selects.

    def load_class(self, published: bool) -> "type[BuiltinWeather]":
        import_path = self.published_class if published and self.published_class else self.graded_class
        weather_class: type[BuiltinWeather] = resolve_name(import_path)
        return weather_class


WEATHERS = {
    "fog": WeatherEntry("reid.weather.fog:Fog", "reid.weather.fog:PublishedFog"),
    "rain": WeatherEntry("reid.weather.rain:Rain", "reid.weather.rain:PublishedRain"),
    "snow": WeatherEntry("reid.weather.snow:Snow"),
    "night": WeatherEntry("reid.weather.camera:Night"),
    "motion": WeatherEntry("reid.weather.camera:Motion"),
}
