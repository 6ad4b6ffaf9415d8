"""Renders a document as HTML, Markdown and LaTeX. Users' text is escaped in all three."""

import base64
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reid.report.document import Document, Picture, PictureGrid, Table

MAX_FILE_STEM_LENGTH = 120
_MEDIA_TYPES = {"svg": "image/svg+xml", "jpg": "image/jpeg"}
# pdflatex rejects these characters in text, and they are common in the labels of variants.
_MATH_COMMANDS = {
    "±": "pm",
    "†": "dagger",
    "↓": "downarrow",
    "↑": "uparrow",
    "→": "rightarrow",
    "≤": "leq",
    "≥": "geq",
    **{letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: unicodedata.name(letter).split()[-1].title() for letter in "ΓΔΘΞΠΣΦΨΩ"},
    "λ": "lambda",
    "Λ": "Lambda",  # Unicode spells the name differently.
}
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # After \\ they would be parsed as its options.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        **{character: f"$\\{command}$" for character, command in _MATH_COMMANDS.items()},
    }
)


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES).replace("--", "-{}-")


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#!]", r"\\\g<0>", " ".join(text.split()))


def render_document(document: Document) -> dict[str, bytes]:
    """Return the content of every file of the report, by its relative path."""
    stems: dict[str, Table | Picture] = {}
    for title, block in _iterate_file_blocks(document):
        slug = "-".join(re.findall("[a-z0-9]+", title.lower()))[:MAX_FILE_STEM_LENGTH]
        stem = f"tables/{slug}" if isinstance(block, Table) else f"figures/{slug}"
        stems[f"{stem}-{len(stems)}" if stem in stems else stem] = block

    environment = Environment(
        loader=PackageLoader("reid.report"),
        autoescape=lambda name: str(name).endswith(".html"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "tex": escape_latex,
        "md": escape_markdown,
        "data_uri": _encode_data_uri,
        "stem": lambda picture: next(stem for stem, block in stems.items() if block is picture),
        "type_name": lambda block: type(block).__name__,
    }

    def render_template(name: str, **context: Any) -> bytes:
        return environment.get_template(name).render(context).encode()

    files = {name: render_template(name, document=document) for name in ("report.html", "report.md", "report.tex")}
    for stem, block in stems.items():
        if isinstance(block, Table):
            files[f"{stem}.tex"] = render_template("table.tex", table=block)
        else:
            files |= {f"{stem}.{suffix}": content for suffix, content in block.files.items()}
    return files


def _iterate_file_blocks(document: Document) -> Iterator[tuple[str, Table | Picture]]:
    """Yield each block that gets a file of its own, after its full title."""
    for section in document.sections:
        for block in section.blocks:
            title = f"{section.title} {block.title}"
            if isinstance(block, PictureGrid):
                yield from ((f"{title} {picture.title}", picture) for picture in block.pictures)
            elif isinstance(block, Table | Picture):
                yield title, block


def _encode_data_uri(picture: Picture) -> str:
    suffix, content = next(iter(picture.files.items()))
    return f"data:{_MEDIA_TYPES[suffix]};base64,{base64.b64encode(content).decode()}"
