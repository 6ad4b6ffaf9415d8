"""Import source files from memory, as the submodules of an isolated package."""

import ast
import importlib.abc
import linecache
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from reid.errors import UserError
from reid.utils.import_graph import find_user_locations, get_called_name, get_module_name

# Code that these functions load is invisible to `find_imported_files`, so an edit to it would go unnoticed.
PATH_LOADERS = ("spec_from_file_location", "SourceFileLoader", "run_path")
DYNAMIC_IMPORTS = ("import_module", "__import__", *PATH_LOADERS)
DYNAMIC_IMPORT_HOOK = "__reid_dynamic_import__"


@dataclass(frozen=True)
class MemoryPackage:
    """Source files that import each other by their own top-level names.

    Attributes:
        name: Name of the package in `sys.modules`.
        entry_path: The key in `files` of the file to run.
        files: Source text by relative path.
        origins: The value of `__file__` by relative path.
    """

    name: str
    entry_path: str
    files: Mapping[str, str]
    origins: Mapping[str, str]

    @property
    def entry_module(self) -> str:
        return f"{self.name}.__entry__"

    @cached_property
    def paths(self) -> dict[str, str | None]:
        """The relative path of each module by its qualified name. Namespace packages have None."""
        paths: dict[str, str | None] = {self.name: None, self.entry_module: self.entry_path}
        for path in self.files.keys() - {self.entry_path}:
            parts = [self.name, *get_module_name(path).split(".")]
            for length in range(2, len(parts)):
                paths.setdefault(".".join(parts[:length]), None)
            paths[".".join(parts)] = path
        return paths

    def qualify(self, module_name: str) -> str:
        """Prefix `module_name` with this package's name if its top-level module is in `files`."""
        is_member = f"{self.name}.{module_name.partition('.')[0]}" in self.paths
        return f"{self.name}.{module_name}" if is_member else module_name

    def import_dynamically(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call `function`, one of `DYNAMIC_IMPORTS`, unless it would load user code that is not in `files`."""
        name = str(arguments[0] if arguments else keywords.get("name", ""))
        if function is importlib.import_module and self.qualify(name) in self.paths:
            return function(self.qualify(name))
        is_user_code = self.qualify(name) != name or find_user_locations(name.partition(".")[0])
        if function.__name__ in PATH_LOADERS or (function.__name__ in DYNAMIC_IMPORTS and is_user_code):
            raise UserError(
                f"{function.__name__}({name!r}) loads code that reid cannot store with a trial. "
                "Import the module with an import statement."
            )
        return function(*arguments, **keywords)


class _ImportRewriter(ast.NodeTransformer):
    """Redirects absolute imports of a package's modules to their qualified names."""

    def __init__(self, package: MemoryPackage) -> None:
        self._package = package

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            qualified = self._package.qualify(alias.name)
            if qualified == alias.name or alias.asname:
                statements.append(ast.Import([ast.alias(qualified, alias.asname)]))
            else:  # `import a.b` loads a.b and binds a.
                top_level = alias.name.partition(".")[0]
                for name in dict.fromkeys([qualified, self._package.qualify(top_level)]):
                    statements.append(ast.Import([ast.alias(name, top_level)]))
        return [ast.copy_location(statement, node) for statement in statements]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom:
        if node.module and not node.level:
            node.module = self._package.qualify(node.module)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if get_called_name(node) in DYNAMIC_IMPORTS:
            node.func, node.args = ast.Name(DYNAMIC_IMPORT_HOOK, ast.Load()), [node.func, *node.args]
        return node


class _MemoryImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.packages: dict[str, MemoryPackage] = {}

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = self.packages.get(fullname.partition(".")[0])
        if package is None or fullname not in package.paths:
            return None
        file = package.paths[fullname]
        return ModuleSpec(fullname, self, is_package=file is None or file.endswith("/__init__.py"))

    def exec_module(self, module: ModuleType) -> None:
        package = self.packages[module.__name__.partition(".")[0]]
        path = package.paths[module.__name__]
        if path is None:
            return
        source = package.files[path]
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        tree = ast.fix_missing_locations(_ImportRewriter(package).visit(ast.parse(source, path)))
        module.__file__ = package.origins.get(path, path)
        setattr(module, DYNAMIC_IMPORT_HOOK, package.import_dynamically)
        exec(compile(tree, path, "exec"), vars(module))


_IMPORTER = _MemoryImporter()


def install_package(package: MemoryPackage) -> None:
    """Make `package` and its modules importable in this process."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    _IMPORTER.packages.setdefault(package.name, package)


def has_installed_packages() -> bool:
    """Return whether this process has loaded any `MemoryPackage`."""
    return bool(_IMPORTER.packages)


def unload_packages() -> None:
    """Forget the modules of every `MemoryPackage`, so that the next import runs them again with fresh globals."""
    for name in [name for name in sys.modules if name.partition(".")[0] in _IMPORTER.packages]:
        del sys.modules[name]


def is_memory_file(filename: str) -> bool:
    """Return whether `filename` is the `co_filename` of code in an installed `MemoryPackage`."""
    return any(filename in package.files for package in _IMPORTER.packages.values())
