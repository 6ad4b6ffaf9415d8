"""A user's Python file together with the modules that it imports, as a value that can be hashed, pickled and stored."""

import ast
import importlib
import traceback
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Self

from reid.errors import UserError, format_truncated_list, get_first_line
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath
from reid.storage.records import Record
from reid.utils.config import validate_name
from reid.utils.import_graph import find_imported_files, read_source
from reid.utils.memory_importer import MemoryPackage, install_package, is_memory_file

MANIFEST_NAME = "bundle.json"


class BundleManifest(Record):
    name: str
    modules: list[str]


def is_bundle_file(filename: str) -> bool:
    """Return whether a traceback frame's `filename` belongs to a loaded `SourceBundle`."""
    return is_memory_file(filename)


def format_error_location(error: BaseException) -> str | None:
    """Return "FILE, line N" for the innermost frame of `error` that is in a bundle, or None."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_bundle_file(frame.filename)]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else None


@dataclass(frozen=True)
class SourceBundle:
    """An entry file and every module that it imports from outside the standard library and installed packages.

    Attributes:
        name: Stem of the entry file.
        source: Text of the entry file.
        modules: Sorted `(relative path, text)` of each imported module, such as `("lib/ops.py", "...")`.
        origins: Where each relative path was read from. It only sets `__file__`, and is not compared or stored.
    """

    name: str
    source: str = field(repr=False)
    modules: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    origins: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read `file` and its imports, and run it. Raises `UserError` if it is missing or fails."""
        if not file.is_file():
            raise UserError(f"The file {file} does not exist.")
        bundle = cls._read_files(file)
        bundle.load_module()
        # Running the file may have extended sys.path, which resolves more of its imports.
        return cls._read_files(file)

    @classmethod
    def _read_files(cls, file: Path) -> Self:
        files = find_imported_files(file.absolute())
        modules = tuple(sorted((path, read_source(origin)) for path, origin in files.items()))
        origins = {path: str(origin) for path, origin in (files | {file.name: file.absolute()}).items()}
        return cls(validate_name(file.stem), read_source(file), modules, origins)

    @property
    def filename(self) -> str:
        return f"{self.name}.py"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the code. It ignores comments, docstrings, formatting and the entry file's name."""
        modules = {path: _normalize_source(text) for path, text in self.modules}
        return compute_fingerprint(_normalize_source(self.source), modules)

    @cached_property
    def _package_name(self) -> str:
        return f"reid_source_{compute_fingerprint(self.name, self.source, self.modules)}"

    def load_module(self) -> ModuleType:
        """Run the entry file, once per process, and return its module.

        The bundle's modules live in a package of their own, so bundles with modules of the same name can coexist.
        """
        files = dict(self.modules) | {self.filename: self.source}
        package = MemoryPackage(self._package_name, self.filename, files, self.origins)
        install_package(package)
        try:
            return importlib.import_module(package.entry_module)
        except (Exception, SystemExit) as error:
            cause = get_first_line(error).replace(f"{package.name}.", "")
            location = format_error_location(error) or self.filename
            raise UserError(f"{location}: {type(error).__name__}: {cause}") from None

    def find_subclass[Base](self, base: type[Base]) -> type[Base]:
        """Return the one subclass of `base` that the entry file defines and that no other class in it extends."""
        module = self.load_module()
        classes = dict.fromkeys(
            value
            for value in vars(module).values()
            if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__
        )
        leaves = [value for value in classes if not any(value in other.__mro__[1:] for other in classes)]
        if len(leaves) != 1:
            base_name = f"{base.__module__.rpartition('.')[0]}.{base.__name__}"
            names = format_truncated_list(leaf.__name__ for leaf in leaves) or "none"
            raise UserError(f"{self.filename} must define one subclass of {base_name}, but has {names}.")
        return leaves[0]

    def save(self, directory: StoragePath) -> None:
        """Write the files to `directory`, laid out so that `read` on the entry file gives this bundle again."""
        for path, text in (*self.modules, (self.filename, self.source)):
            (directory / path).write_bytes(text.encode())
        BundleManifest(name=self.name, modules=[path for path, _ in self.modules]).save(directory / MANIFEST_NAME)

    @classmethod
    def load(cls, directory: StoragePath) -> Self | None:
        """Read the bundle that `save` wrote to `directory`, without running it. Returns None if there is none."""
        manifest = BundleManifest.load(directory / MANIFEST_NAME)
        if manifest is None:
            return None
        modules = tuple((path, (directory / path).read_bytes().decode()) for path in manifest.modules)
        return cls(manifest.name, (directory / f"{manifest.name}.py").read_bytes().decode(), modules)


def _normalize_source(source: str) -> str:
    """Return `source` in canonical formatting, without comments and docstrings."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Raised again, with its location, if the module is ever imported.
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [statement for statement in node.body if not _is_no_op(statement)]
    return ast.unparse(tree)


def _is_no_op(statement: ast.stmt) -> bool:
    is_literal = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_literal or isinstance(statement, ast.Pass)
