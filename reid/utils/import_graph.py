"""Static discovery of the user's own modules that a Python file imports."""

import ast
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path

from reid.errors import UserError

MAX_MODULE_COUNT = 1000
MAX_SOURCE_BYTES = 4 * 2**20
# These count as installed even when they are editable installs from a source checkout.
FRAMEWORK_PACKAGES = ("reid", "torch", "torchvision", "timm", "numpy")


def read_source(file: Path) -> str:
    """Return the text of the Python file `file`, with universal newlines and no byte order mark."""
    if file.stat().st_size > MAX_SOURCE_BYTES:
        raise UserError(f"{file} is larger than {MAX_SOURCE_BYTES // 2**20} MiB, the limit for a source file.")
    try:
        return file.read_text("utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def get_module_name(path: str) -> str:
    """Convert a relative path such as "lib/ops.py" or "lib/__init__.py" to a dotted module name."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def get_called_name(call: ast.Call) -> str | None:
    """Return "f" for a call of `f` or of `anything.f`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def find_imported_files(entry_file: Path) -> dict[str, Path]:
    """Find the files that `entry_file` imports, transitively, outside the standard library and installed packages.

    Modules resolve as they do for a script: beside `entry_file` first, and then on `sys.path`. Imports inside
    functions count too.

    Returns:
        The file of each module, keyed by its path relative to its import root, such as "lib/ops.py".
    """
    importlib.invalidate_caches()
    files: dict[str, Path] = {}
    visited: set[str] = set()
    pending = list(_iterate_imports(entry_file, package=[]))
    while pending:
        name = pending.pop()
        if name in visited:
            continue
        visited.add(name)
        if "." in name:
            pending.append(name.rpartition(".")[0])
        file = _find_module_file(name, entry_file)
        if file is None:
            continue
        path = name.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")
        files[path] = file
        if len(files) > MAX_MODULE_COUNT:
            raise UserError(
                f"{entry_file} imports more than {MAX_MODULE_COUNT:,} modules that are not installed, such as {name}. "
                "Install that package with `pip install`, without --editable."
            )
        pending += _iterate_imports(file, package=path.split("/")[:-1])
    return files


def find_user_locations(name: str, entry_file: Path | None = None) -> list[Path]:
    """Return the file, or the package directories, of the top-level module `name` if it is the user's own code."""
    if name in sys.stdlib_module_names or name in FRAMEWORK_PACKAGES or not name.isidentifier():
        return []
    # A method file named clip.py that imports `clip` means the installed package, not itself.
    script_directory = [str(entry_file.parent)] if entry_file and entry_file.stem != name else []
    spec = PathFinder.find_spec(name, [*script_directory, *sys.path])
    if spec is None or spec.origin is None:
        try:  # Editable installs register a finder of their own, which takes precedence over namespace packages.
            installed_spec = importlib.util.find_spec(name)
        except ValueError:  # The module is loaded, and has no spec.
            installed_spec = None
        if installed_spec and (spec is None or installed_spec.origin):
            spec = installed_spec
    if spec is None:
        return []
    # Iterating over a namespace package's path would recompute it from sys.path alone.
    directories = getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations)
    locations = [Path(location) for location in directories or filter(None, [spec.origin])]
    if any(_is_installation_directory(location.parent) for location in locations):
        return []
    return [location for location in locations if location.exists() and location != entry_file]


@cache
def _is_installation_directory(directory: Path) -> bool:
    return directory.name in ("site-packages", "dist-packages") or any(directory.glob("*.dist-info"))


def _find_module_file(name: str, entry_file: Path) -> Path | None:
    top_level, *submodules = name.split(".")
    for location in find_user_locations(top_level, entry_file):
        if location.is_file() and submodules:
            continue
        stem = location.parent / top_level if location.is_file() else location.joinpath(*submodules)
        for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
            if file.is_file():
                return file
        if any(stem.with_name(stem.name + suffix).is_file() for suffix in EXTENSION_SUFFIXES):
            raise UserError(
                f"{entry_file.name} imports {name}, a compiled extension, which reid cannot store with a trial. "
                f"Install {top_level} on every node with `pip install`, without --editable."
            )
    return None


def _iterate_imports(file: Path, package: list[str]) -> Iterator[str]:
    """Yield the absolute names that `file` imports. For `from a import b` these are "a" and "a.b"."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(read_source(file))
    except SyntaxError:  # Raised again, with its location, when the module runs.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: max(0, len(package) - node.level + 1)] if node.level else []
            base = [*parents, node.module] if node.module else parents
            yield from (".".join([*base, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and get_called_name(node) == "import_module" and node.args:
            argument = node.args[0]
            if isinstance(argument, ast.Constant) and isinstance(argument.value, str):
                yield argument.value
