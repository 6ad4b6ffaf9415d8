import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from reid.errors import UserError
from reid.storage.paths import StoragePath
from reid.storage.source_bundle import SourceBundle
from reid.utils.memory_importer import unload_packages

LIBRARY = {
    "helper.py": "VALUE = 1\n",
    "package/__init__.py": "from .inner import VALUE\n",
    "package/inner.py": "from helper import VALUE\n",
    "namespace/nested/leaf.py": "VALUE = 1\n",
    "unused.py": "VALUE = 1\n",
}
PACKAGE_FILES = ["helper.py", "package/__init__.py", "package/inner.py"]


def read_bundle(source, files=LIBRARY, directory="project"):
    for path, text in (files | {"entry.py": source}).items():
        Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, path).write_text(text)
    return SourceBundle.read(Path(directory, "entry.py"))


@pytest.mark.parametrize(
    ("statement", "expression", "expected_files"),
    [
        ("import helper", "helper.VALUE", ["helper.py"]),
        ("import json, helper as other", "other.VALUE", ["helper.py"]),
        ("from helper import *", "VALUE", ["helper.py"]),
        ("from . import helper", "helper.VALUE", ["helper.py"]),
        ("import package.inner", "package.inner.VALUE", PACKAGE_FILES),
        ("from package import inner", "inner.VALUE", PACKAGE_FILES),
        ("import namespace.nested.leaf", "namespace.nested.leaf.VALUE", ["namespace/nested/leaf.py"]),
        ("import importlib", "importlib.import_module('helper').VALUE", ["helper.py"]),
        ("def load():\n    import helper\n    return helper", "load().VALUE", ["helper.py"]),
        ("import json, numpy, yaml, reid", "1", []),
    ],
)
def test_read_collects_exactly_the_imported_user_modules(statement, expression, expected_files):
    bundle = read_bundle(f"{statement}\ndef get_value():\n    return {expression}\n")
    assert [path for path, _ in bundle.modules] == expected_files
    Path("project").rename("moved")
    assert bundle.load_module().get_value() == 1


@pytest.mark.parametrize(
    "prefix", ["", "import sys, pathlib\nsys.path.append(str(pathlib.Path(__file__).parents[1]))\n"]
)
def test_read_collects_modules_on_sys_path(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path] + ([] if prefix else [str(tmp_path)]))
    for value in (1, 22):
        Path("shared_library.py").write_text(f"VALUE = {value}\n")
        bundle = read_bundle(prefix + "from shared_library import VALUE\n")
        assert (bundle.load_module().VALUE, len(bundle.modules)) == (value, 1)
    sys.modules.pop("shared_library", None)


def test_bundles_with_same_module_name_are_isolated():
    source = "def get_value():\n    import helper\n    return helper.VALUE\n"
    bundles = [read_bundle(source, {"helper.py": f"VALUE = {value}"}, f"project{value}") for value in (1, 2)]
    assert [bundle.load_module().get_value() for bundle in bundles] == [1, 2]
    assert "helper" not in sys.modules


def test_pickled_bundle_runs_in_another_process_without_its_files():
    bundle = read_bundle("from package import VALUE\n")
    Path("project").rename("moved")
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).load_module().VALUE)"
    process = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(bundle), capture_output=True)
    assert process.stdout == b"1\n", process.stderr


def test_saved_bundle_loads_and_reads_as_equal():
    bundle = read_bundle("import package, namespace.nested.leaf\n")
    bundle.save(StoragePath.from_uri("saved"))
    assert SourceBundle.load(StoragePath.from_uri("saved")) == SourceBundle.read(Path("saved/entry.py")) == bundle


def test_fingerprint_depends_on_code_only():
    original = read_bundle("import helper\ndef f(x):\n    return (x + 1)\n").fingerprint
    reformatted = '"""Doc."""\r\nimport helper  # Why.\r\n\r\ndef f( x, ):\r\n\t"""Doc."""\r\n\treturn x+1'
    assert read_bundle(reformatted, {"helper.py": "# Why.\nVALUE=1"}).fingerprint == original
    assert read_bundle(reformatted, {"helper.py": "VALUE = 2"}).fingerprint != original
    assert read_bundle(reformatted.replace("x+1", "x+1.0")).fingerprint != original


def test_unload_packages_resets_module_state():
    bundle = read_bundle("import helper\n")
    bundle.load_module().helper.VALUE = 2
    unload_packages()
    assert bundle.load_module().helper.VALUE == 1


@pytest.mark.parametrize(
    ("source", "files", "message"),
    [
        ("import broken", {"broken.py": "\n1 / 0"}, "broken.py, line 2: ZeroDivisionError"),
        ("import broken", {"broken.py": "def f(:"}, r"SyntaxError: .* \(broken.py, line 1\)"),
        ("import package.missing", LIBRARY, "entry.py, line 1: ModuleNotFoundError: No module named 'package.missing'"),
        ("import sys\nsys.exit(0)", {}, "entry.py, line 2: SystemExit"),
        ("import native", {"native.so": ""}, "compiled extension"),
        ("import runpy\nrunpy.run_path('project/helper.py')", LIBRARY, "with an import statement"),
        ("import helper\n__import__('helper')", LIBRARY, "with an import statement"),
    ],
)
def test_read_reports_invalid_source(source, files, message):
    with pytest.raises(UserError, match=message):
        read_bundle(source, files)
