"""Converts attribute values from text to typed columns."""

import re
import unicodedata
from collections.abc import Sequence

import pyarrow as pa

_MISSING_NUMBER = re.compile(r"n/?a|nan|null|none|-|#.+", re.IGNORECASE)  # The last matches spreadsheet errors.
# Leading zeros and more digits than float64 can hold indicate a code, not a quantity.
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})([.,]\d*)?|[.,]\d+)([eE][-+]?\d\d?)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def normalize_text(text: str) -> str:
    """Return `text` with single spaces and composed accents, so that values that look alike are equal."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def build_attribute_table(names: Sequence[str], rows: Sequence[Sequence[str]]) -> pa.Table:
    """Return a table with the columns `names` from `rows` of text, in which "" is a missing value.

    A column is float64 if all its values are numbers, and string otherwise. Columns with no values are omitted.
    """
    columns = {name: _convert_column([row[index] for row in rows]) for index, name in enumerate(names)}
    return pa.table({name: column for name, column in columns.items() if column.null_count < len(column)})


def _convert_column(cells: list[str]) -> pa.Array:
    values = {cell for cell in set(cells) if cell and not _MISSING_NUMBER.fullmatch(cell)}
    with_comma = [value for value in values if "," in value]
    # "1,250" is a decimal only if another value, such as "12,5", shows that the comma does not separate thousands.
    is_ambiguous = bool(with_comma) and all(map(_THOUSANDS.fullmatch, with_comma))
    if values and not is_ambiguous and all(map(_NUMBER.fullmatch, values)):
        numbers = {value: float(value.replace(",", ".")) for value in values}
        return pa.array(list(map(numbers.get, cells)), pa.float64())
    texts = {cell: normalize_text(cell) or None for cell in set(cells)}
    return pa.array(list(map(texts.get, cells)), pa.string())
