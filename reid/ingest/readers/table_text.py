"""Splits delimited text into cells, and parses the cells that all tables share."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice

from reid.data.manifest import Box

HEADER_SEARCH_LINES = 20
SEPARATORS = ",;\t|"

_NUMBER = re.compile(r"[-+]?(\d{1,9}([.,]\d*)?|\.\d+)([eE][-+]?\d\d?)?")
_THOUSANDS = re.compile(r"[1-9]\d?,\d{3}")


def iterate_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` lazily. `io.StringIO` would copy it at four bytes per character."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def iterate_candidate_headers(text: str, separators: str = SEPARATORS) -> Iterator[tuple[int, str, list[str]]]:
    """Yield `(line index, separator, cells)` for each of the first lines of `text`, split by each of `separators`."""
    for line_index, line in enumerate(islice(iterate_lines(text), HEADER_SEARCH_LINES)):
        for separator in separators:
            cells = next(csv.reader([line[:10_000].strip(" ")], delimiter=separator, skipinitialspace=True), [])
            yield line_index, separator, [cell.strip() for cell in cells]


def iterate_rows(text: str, separator: str, start: int, problems: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line number, cells)` for each nonempty row from the line index `start`.

    A syntax error ends the iteration, and is appended to `problems`.
    """
    reader = csv.reader(islice(iterate_lines(text), start, None), delimiter=separator, skipinitialspace=True)
    line_number = start + 1
    try:
        for cells in reader:
            stripped = list(map(str.strip, cells))
            if any(stripped):
                yield line_number, stripped
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        problems.append(f"line {line_number}: {error}. Is a quote left open?")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


@lru_cache(maxsize=2**16)
def parse_number(cell: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Raises `ValueError` if it is ambiguous or no number."""
    if _THOUSANDS.fullmatch(cell):
        raise ValueError(f"in '{cell}' the comma may mark thousands or decimals. Write it without the comma")
    if not is_number(cell) or abs(number := float(cell.replace(",", "."))) >= 1e9:
        raise ValueError(f"'{cell}' is not a number, or is too large")
    return number


@lru_cache(maxsize=2**16)
def parse_integer(cell: str) -> int:
    """Parse a whole number, which trackers often write as 12.0 or 1.2e+01."""
    if not (number := parse_number(cell)).is_integer():
        raise ValueError(f"'{cell}' is not a whole number")
    return int(number)


@lru_cache(maxsize=2**16)
def intern_value[Value](value: Value) -> Value:
    """Return a recently seen object that equals `value`, so that a million annotations share their repeated values."""
    return value


def build_box(numbers: Sequence[float], has_corners: bool) -> Box:
    """Return the smallest pixel box that covers (left, top, right, bottom), or (left, top, width, height).

    A box with no area stays without area.
    """
    left, top, right, bottom = numbers
    if not has_corners:
        right, bottom = left + right, top + bottom
    round_up = math.ceil if right > left and bottom > top else math.floor
    return (
        intern_value(math.floor(left)),
        intern_value(math.floor(top)),
        intern_value(round_up(right)),
        intern_value(round_up(bottom)),
    )
