"""Finds errors and suspicious patterns in a dataset's labels."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from reid.data.manifest import DatasetManifest, ImageAnnotation
from reid.data.records import DatasetRecord
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import escape_surrogates
from reid.ingest.missing_files import format_missing_files
from reid.ingest.splits import find_shared_identities, list_partitions
from reid.ingest.video import is_video

MAX_LISTED_PROBLEMS = 20


def format_problems(source: object, problems: Sequence[str]) -> str:
    """Return one error message for all `problems` of `source`."""
    if len(problems) == 1:
        return escape_surrogates(f"{source}: {problems[0]}")
    return escape_surrogates("\n  ".join([f"{source} has {len(problems):,} problems:", *problems]))


def truncate_problems(problems: list[str]) -> list[str]:
    """Return the first MAX_LISTED_PROBLEMS of `problems`, followed by a count of the rest."""
    excess = len(problems) - MAX_LISTED_PROBLEMS
    return [*problems[:MAX_LISTED_PROBLEMS], f"There are {excess:,} more like these."] if excess > 0 else problems


def get_file_order(annotation: ImageAnnotation) -> tuple[str, int, tuple[int, ...]]:
    """Return the sort key under which each file is read once, and each video from its start to its end."""
    return annotation.name, annotation.frame if is_video(annotation.name) else 0, annotation.box or ()


def validate_manifest(manifest: DatasetManifest) -> None:
    """Raise one `UserError` with all label problems of `manifest` and, if there are any, its missing files too."""
    partitions = list_partitions(manifest)
    annotations = sorted((entry for partition in partitions.values() for entry in partition), key=get_file_order)
    problems = manifest.problems + find_shared_identities(partitions)
    problems += truncate_problems(list(dict.fromkeys(_find_conflicting_labels(annotations))))
    if problems:
        names = list(dict.fromkeys(annotation.name for annotation in annotations))
        raise UserError(format_problems("The source", problems + format_missing_files(manifest.root, names)))
    if not annotations:
        raise UserError(f"Found no images in {manifest.root}.")


def _find_conflicting_labels(annotations: Sequence[ImageAnnotation]) -> Iterator[str]:
    for first, second in pairwise(annotations):
        if first.box == second.box and get_file_order(first) == get_file_order(second) and first != second:
            label = next(
                label
                for label in ("identity", "camera", "track", "sequence", "frame")
                if getattr(first, label) != getattr(second, label)
            )
            yield (
                f"{first.name} is listed with {label} '{getattr(first, label)}' and with {label} "
                f"'{getattr(second, label)}'. Remove one of them or, if it is a full frame, give each vehicle's box."
            )


def validate_splits_have_matches(record: DatasetRecord) -> None:
    for name, split in record.splits.items():
        if split.unmatched < split.counts.queries:
            continue
        if split.rule == "frame":
            requirement = f"{split.min_frame_gap:,} or more frames away. Lower --min-frame-gap."
        else:
            requirement = f"and another {split.rule}. Check that query and gallery spell identities alike."
        raise UserError(
            f"No query of the split '{name}' has a true match: a gallery image with its identity {requirement}"
        )


def find_label_warnings(index: pa.Table) -> Iterator[str]:
    """Yield notes on patterns in `index` that may be labeling mistakes, but also occur in published data."""
    hash_counts = pc.value_counts(index["hash"])
    repeated_hashes = hash_counts.field("values").filter(pc.greater(hash_counts.field("counts"), 1))
    repeated = index.select(["hash", "identity", "name"]).filter(pc.is_in(index["hash"], repeated_hashes))
    images = repeated.group_by("hash", use_threads=False).aggregate([("identity", "count_distinct"), ("name", "min")])
    if names := sorted(images.filter(pc.field("identity_count_distinct") > 1)["name_min"].to_pylist()):
        yield f"{len(names):,} images are also filed under another identity: {format_truncated_list(names)}."
    tracked = index.select(["identity", "track", "camera"]).filter(pc.field("track") != "")
    tracks = tracked.group_by(["identity", "track"], use_threads=False).aggregate([("camera", "count_distinct")])
    if track_count := len(tracks.filter(pc.field("camera_count_distinct") > 1)):
        yield (
            f"{track_count:,} tracks have the same name under several cameras. They are treated as separate tracks, "
            "and may match. If each is one track, import with `--column camera=`."
        )
