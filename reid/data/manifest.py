"""The output of a dataset reader: labels and file names, before any image is opened."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from reid.errors import UserError

MAX_LABEL_BYTES = 256 * 2**20

type Box = tuple[int, int, int, int]  # (left, top, right, bottom) in pixels


@dataclass(frozen=True, slots=True)
class ImageAnnotation:
    """One image of a vehicle: a whole file, or a box in an image or in a video frame."""

    name: str  # The file's path relative to `DatasetManifest.root`.
    identity: str
    camera: str = ""
    track: str = ""
    box: Box | None = None
    sequence: str = ""
    frame: int = 0  # The frame number in `sequence`. If `name` is a video, its first frame is 1.
    # The values of `DatasetManifest.attribute_names`, with "" for a missing one.
    attributes: tuple[str, ...] = field(default=(), compare=False)


@dataclass
class SplitManifest:
    """An evaluation split: either fixed `query` and `gallery` lists, or a `pool` from which they are sampled."""

    query: list[ImageAnnotation] = field(default_factory=list)
    gallery: list[ImageAnnotation] = field(default_factory=list)
    pool: list[ImageAnnotation] = field(default_factory=list)
    draw_count: int = 1
    is_validation: bool = False

    def __iter__(self) -> Iterator[ImageAnnotation]:
        return iter(self.query + self.gallery + self.pool)


class SplitCounts(NamedTuple):
    identities: int
    images: int
    queries: int = 0
    gallery: int = 0


@dataclass
class DatasetManifest:
    root: Path
    train: list[ImageAnnotation]
    splits: dict[str, SplitManifest] = field(default_factory=dict)
    is_unsplit: bool = False  # The source defines no splits, so `train` has every image.
    is_benchmark: bool = False  # The splits are a published protocol, which the import must not alter.
    published_counts: dict[str, SplitCounts] = field(default_factory=dict)
    attribute_names: tuple[str, ...] = ()
    min_frame_gap: int = 0  # Positive for tracking data, where it selects the "frame" exclusion rule.
    notes: list[str] = field(default_factory=list)
    # Errors in the labels. The importer reports them in one message, together with those that it finds itself.
    problems: list[str] = field(default_factory=list)


def read_label_text(file: Path, encoding: str = "utf-8-sig", errors: str = "strict") -> str:
    """Return the text of a label file. Raises `UserError` if it is missing, too large or not in `encoding`."""
    if not file.is_file():
        raise UserError(f"The label file {file} is missing.")
    if (size := file.stat().st_size) > MAX_LABEL_BYTES:
        raise UserError(f"{file} has {size >> 20:,} MiB, past the limit of {MAX_LABEL_BYTES >> 20} MiB for labels.")
    try:
        return file.read_text(encoding, errors).removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"Unknown encoding '{encoding}'. Try utf-8, utf-16 or cp1252.") from None
    except UnicodeError:
        raise UserError(
            f"{file} is not {encoding.removesuffix('-sig').upper()} text. Save it as UTF-8 ('CSV UTF-8' in a "
            "spreadsheet), or give a table's encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None
