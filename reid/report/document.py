"""The content of a report, independent of the markup language."""

import math
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Literal, NamedTuple

MAX_PANEL_COLUMNS = 8

type CellStyle = Literal["", "best", "second", "missing"]


class Cell(NamedTuple):
    text: str
    detail: str = ""  # Follows `text` in smaller type.
    style: CellStyle = ""


MISSING_CELL = Cell("missing", style="missing")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    label_column_count: int = 1  # The leading columns that hold text. The others hold numbers.
    legend: list[str] = field(default_factory=list)  # Short lines that define symbols, and are part of the table.
    note: str = ""
    column_groups: list[str] = field(default_factory=list)  # Headings that each span equally many number columns.
    caption: str = ""  # Makes the table's LaTeX file a complete float.
    is_collapsed: bool = False  # The HTML page shows only the title until it is clicked.

    @property
    def text_rows(self) -> list[list[str]]:
        """The rows as plain text, for a terminal."""
        return [[f"{cell.text} {cell.detail}".strip() for cell in row] for row in self.rows]

    @property
    def group_span(self) -> int:
        """The number of columns under each of `column_groups`."""
        return (len(self.header) - self.label_column_count) // len(self.column_groups) if self.column_groups else 1

    def split_into_panels(self) -> list["Table"]:
        """Split the number columns evenly into tables of at most MAX_PANEL_COLUMNS, each with the label columns."""
        label_count, span = self.label_column_count, self.group_span
        group_count = (len(self.header) - label_count) // span
        panel_count = math.ceil(group_count / (MAX_PANEL_COLUMNS // span))
        if panel_count <= 1:
            return [self]
        panels = []
        for groups in batched(range(group_count), math.ceil(group_count / panel_count)):
            first, end = groups[0], groups[-1] + 1
            indices = [*range(label_count), *range(label_count + first * span, label_count + end * span)]
            header, rows = (
                [self.header[index] for index in indices],
                [[row[index] for index in indices] for row in self.rows],
            )
            panels.append(replace(self, header=header, rows=rows, column_groups=self.column_groups[first:end]))
        return panels


@dataclass(frozen=True)
class BulletList:
    title: str
    sentences: list[str]
    note: str = ""


@dataclass(frozen=True)
class Picture:
    title: str
    files: dict[str, bytes]  # By suffix. HTML and Markdown use the first, and LaTeX the last.
    note: str = ""


@dataclass(frozen=True)
class PictureGrid:
    title: str
    pictures: list[Picture]
    note: str = ""


type Block = Table | BulletList | Picture | PictureGrid


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


@dataclass(frozen=True)
class Document:
    title: str
    paragraphs: list[str]
    sections: list[Section]
