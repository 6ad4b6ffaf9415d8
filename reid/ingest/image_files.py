"""Finds and validates image files that are not part of a dataset, for `embed`, `search` and `weather`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from reid.data.images import FORMAT_NAMES, InvalidImageError
from reid.data.manifest import ImageAnnotation
from reid.errors import UserError
from reid.ingest.file_listing import escape_surrogates, format_skipped_files, is_image, list_files_recursively
from reid.ingest.scan import ScannedImage, scan_images
from reid.ingest.synthetic import open_dataset
from reid.storage.workspace import Workspace
from reid.utils.logging import get_logger
from reid.visualization.contact_sheets import select_evenly_spaced

logger = get_logger(__name__)


def find_images(source: Path) -> tuple[Path, list[str]]:
    """Return `(root, names)` for the file `source`, or for the images below it. Logs the files that are skipped."""
    if source.is_file():
        return source.parent, [source.name]
    if not source.is_dir():
        raise UserError(f"{source} does not exist.")
    files = list_files_recursively(source)
    names = [name for name in files if is_image(name)]
    notes = format_skipped_files([name for name in files if not is_image(name)])
    if not names:
        raise UserError(" ".join([f"{source} holds no {FORMAT_NAMES} images.", *notes]))
    for note in notes:
        logger.warning(f"{source}: {note}")
    return source, names


def scan_valid_images(root: Path, names: Sequence[str]) -> Iterator[ScannedImage]:
    """Yield the usable images among the files `names` below `root`, then raise `UserError` if any is unusable."""
    failures = []
    for name, result in zip(names, scan_images(root, [ImageAnnotation(name, "") for name in names]), strict=True):
        if isinstance(result, InvalidImageError):
            failures.append(f"\n  {escape_surrogates(name)}: {result}")
        else:
            yield result
    if failures:
        raise UserError(f"{len(failures):,} images in {root} cannot be used. Fix or remove them:{''.join(failures)}")


def sample_images(workspace: Workspace, source: str, count: int, sheet: Path) -> list[bytes]:
    """Return up to `count` evenly spaced encoded images from `source`: a file, a directory or a dataset's name.

    Raises `UserError` if the output file `sheet` is one of the source's images.
    """
    if not Path(source).exists() and "/" not in source:
        dataset = open_dataset(workspace, source)
        images = dataset.open_images()
        return [images[row] for row in select_evenly_spaced(len(dataset.index), count)]
    root, names = find_images(Path(source))
    if sheet.exists() and any(sheet.samefile(root / name) for name in names if (root / name).exists()):
        raise UserError(f"{sheet} is one of the images in {source}. Give another --out.")
    sampled_names = [names[index] for index in select_evenly_spaced(len(names), count)]
    return [image.encoded for image in scan_valid_images(root, sampled_names)]
