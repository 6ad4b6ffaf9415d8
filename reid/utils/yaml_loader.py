"""Load YAML as users mean it, within limits on its size and depth."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from reid.errors import UserError

MAX_YAML_BYTES = 2**20  # Applies to a file, and to its content once all aliases are expanded.
MAX_YAML_DEPTH = 32
MAX_INTEGER_DIGITS = 100

_TAG_PREFIX = "tag:yaml.org,2002:"
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?(0|[1-9][0-9]{{0,{MAX_INTEGER_DIGITS - 1}}})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and `007`, `no` and dates as strings. Rejects duplicate keys and non-JSON types."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG_PREFIX + tag, re.compile(f"^({pattern})$")) for tag, pattern in _SCALAR_PATTERNS.items()]
    }
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.removeprefix(_TAG_PREFIX) in (*_SCALAR_PATTERNS, "str", "seq", "map")
    }

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # Each composed node's expanded size and height.

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Enforce the limits while parsing, before any alias is expanded."""
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        too_deep = f"it is nested more than {MAX_YAML_DEPTH} levels deep"
        if self._depth >= MAX_YAML_DEPTH:
            raise yaml.MarkedYAMLError(problem=too_deep, problem_mark=mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extents[node] = self._measure_node(node)
        elif node not in self._extents:
            raise yaml.MarkedYAMLError(problem="an alias refers to a value that contains it", problem_mark=mark)
        size, height = self._extents[node]
        if height > MAX_YAML_DEPTH:
            raise yaml.MarkedYAMLError(problem=too_deep, problem_mark=mark)
        if size > MAX_YAML_BYTES:
            problem = f"with its aliases expanded, it is over the limit of {MAX_YAML_BYTES >> 20} MiB"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def _measure_node(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [item for pair in node.value for item in pair]
        extents = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((height for _, height in extents), default=0)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a single value", problem_mark=key.start_mark)
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            keys.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes every string that `_Loader` would read as another type, such as "1e-3"."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


def format_yaml(content: Any) -> str:
    """Serialize `content` so that `parse_yaml` returns an equal value."""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def parse_yaml(text: bytes | str, source: str) -> Any:
    """Parse `text`. Raises `UserError` with `source` and the line number if it is invalid or over a limit."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "\xa0" in (text if isinstance(text, str) else text.decode(errors="replace")):
            hint += " It has no-break spaces, as text from a web page often does: type plain ones."
        raise UserError(f"{source}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, LookupError):
        raise UserError(f"{source} has a value that does not match its explicit tag, such as !!int.") from None


def load_yaml_file(path: Path) -> Any:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is over {MAX_YAML_BYTES >> 20} MiB, the limit for a sweep file.")
    return parse_yaml(path.read_bytes(), str(path))
