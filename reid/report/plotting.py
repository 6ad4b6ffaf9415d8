"""Matplotlib layout and export that all figures share."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reid.report.document import Picture

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
MARKERS = "osD^v<>P"
FIGURE_WIDTH_INCHES = 7
LEGEND_WIDTH_CHARACTERS = 110
_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a user's label is text.
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    "svg.hashsalt": "reid",
}

type Legend = Sequence[tuple[str, Any]]  # Labels and Matplotlib handles.


@contextmanager
def use_report_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # Matplotlib warns once per character that its font lacks. The tables show such labels in full.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def create_panels(
    titles: Sequence[str], legend: Legend = (), max_columns: int = 3, panel_height: float = 2.6, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a panel for each of `titles` above a shared `legend`. `options` go to `subplots`."""
    column_count = min(max_columns, len(titles))
    row_count = math.ceil(len(titles) / column_count)
    labels = [textwrap.shorten(label, LEGEND_WIDTH_CHARACTERS - 10, placeholder="...") for label, _ in legend]
    legend_column_count = min(5, LEGEND_WIDTH_CHARACTERS // (10 + max(map(len, labels), default=0)))
    height = panel_height * row_count + 0.19 * math.ceil(len(legend) / legend_column_count)
    figure = Figure((FIGURE_WIDTH_INCHES, height), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, **options).ravel())
    for panel, title in zip(panels, titles, strict=False):
        panel.set_title(textwrap.fill(title, 90 // column_count))
    for panel in panels[len(titles) :]:
        panel.remove()
    if legend:
        # Matplotlib drops a label that starts with an underscore, so each gets a leading space.
        handles, labels = [handle for _, handle in legend], [f" {label}" for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=legend_column_count, frameon=False)
    return figure, panels[: len(titles)]


def set_category_ticks(panel: Axes, labels: Sequence[str], width_characters: int, offset: float = 0) -> None:
    """Label the x positions `offset`, `offset + 1`, ..., rotated if they exceed the panel's `width_characters`."""
    is_crowded = len(labels) * (1 + max(map(len, labels))) > width_characters
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    panel.set_xticks([index + offset for index in range(len(labels))], labels, **rotation)


def export_figure(title: str, figure: Figure, note: str) -> Picture:
    """Render `figure` as SVG and PDF, without timestamps so that equal results give equal files."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # Both files reuse the layout.
    files = {}
    for suffix, metadata in (("svg", {"Date": None}), ("pdf", {"CreationDate": None})):
        figure.savefig(buffer := io.BytesIO(), format=suffix, metadata=metadata)
        files[suffix] = buffer.getvalue()
    return Picture(title, files, note)
