"""Finds a method by its built-in name or by the path of a user's file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import WeakSet

from reid.errors import UserError, format_unknown_name
from reid.methods.adasp import AdaSP
from reid.methods.allweather import AllWeather
from reid.methods.base import Method
from reid.methods.baseline import Baseline
from reid.methods.clipreid import ClipReidResNet, ClipReidVit
from reid.methods.msinet import MsiNet
from reid.methods.onnx_model import ONNX_METHOD, OnnxModel
from reid.methods.recipe import Recipe
from reid.methods.tvrvi import Tvrvi
from reid.methods.validation import validate_method_class
from reid.models.onnx_file import is_onnx_file
from reid.storage.hashing import compute_fingerprint
from reid.storage.source_bundle import SourceBundle
from reid.utils.config import resolve_user_path

METHODS: dict[str, type[Method]] = {
    "baseline": Baseline,
    "adasp": AdaSP,
    "clipreid_rn50": ClipReidResNet,
    "clipreid_vit": ClipReidVit,
    "msinet": MsiNet,
    "allweather": AllWeather,
    "tvrvi": Tvrvi,
}
# Every built-in method that a stored trial can name. Users select `OnnxModel` by giving a model file.
STORED_METHODS = METHODS | {ONNX_METHOD: OnnxModel}
_validated_classes: WeakSet[type[Method]] = WeakSet()


@dataclass(frozen=True)
class MethodCode:
    """A picklable reference to a method: the name of a built-in one, or the source files of a user's."""

    name: str
    bundle: SourceBundle | None = None

    @classmethod
    def find(cls, name: str, base_directory: Path) -> Self:
        """Resolve `name`, which is a built-in method or the path of a .py file relative to `base_directory`."""
        if is_onnx_file(Path(name)):
            raise UserError(
                f"{name} is already trained. Use `reid eval`, or the variant {{name: NAME, model: {name}}}."
            )
        if not name.endswith(".py"):
            if name.lower() not in METHODS:
                raise UserError(
                    format_unknown_name("method", name, METHODS) + " Your own method is a path that ends in .py."
                )
            return cls(name.lower())
        file = resolve_user_path(name, base_directory)
        if not file.is_file():
            raise UserError(f"The method's file {file} does not exist.")
        bundle = SourceBundle.read(file)
        return cls(bundle.name, bundle)

    @property
    def source(self) -> str | None:
        """The text of a user's entry file, or None for a built-in method."""
        return self.bundle.source if self.bundle else None

    @property
    def method(self) -> type[Method]:
        if self.bundle is None:
            return STORED_METHODS[self.name]
        method_class = self.bundle.find_subclass(Method)
        if method_class not in _validated_classes:
            validate_method_class(method_class, f"{method_class.__name__} in {self.bundle.filename}")
            _validated_classes.add(method_class)
        return method_class

    @property
    def base_versions(self) -> list[int]:
        """The versions of the built-in methods that this method is or extends."""
        return [built_in.version for built_in in METHODS.values() if issubclass(self.method, built_in)]

    @property
    def version(self) -> str:
        """A digest of `base_versions` and of the exact text of a user's files."""
        return self.compute_version(self.bundle)

    def compute_version(self, bundle: SourceBundle | None) -> str:
        """Return what `version` would be with `bundle`, which differs from `self.bundle` at most in formatting."""
        modules = [dict(bundle.modules)] if bundle and bundle.modules else []
        return compute_fingerprint(self.base_versions, bundle.source if bundle else None, *modules)

    def parse_recipe(self, settings: Mapping[str, object]) -> Recipe:
        """Validate `settings` against the method's `Settings`. Raises `UserError` if they are invalid."""
        return self.method.Settings.parse(dict(settings), self.name)
