"""Adds a hold-out split to a manifest, and assigns each annotation to training, validation or test."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from operator import attrgetter

import numpy as np
import pyarrow as pa

from reid.data.dataset import HOLDOUT_SPLIT
from reid.data.holdout import select_holdout_identities
from reid.data.manifest import DatasetManifest, ImageAnnotation, SplitManifest
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import escape_surrogates

_PARTITION_NAMES = {"train": "training", "val": "validation", "test": "test"}


def add_holdout_split(manifest: DatasetManifest, amount: float, scanned: pa.Table | None = None) -> DatasetManifest:
    """Return `manifest` with a fraction (or a count) `amount` of its training identities moved to a test split.

    Args:
        manifest: Must have no test split.
        amount: 0 holds out nothing.
        scanned: The index rows of the candidate images. Without it, all files are assumed to differ.
    """
    if any(not split.is_validation for split in manifest.splits.values()):
        raise UserError(
            "--holdout is for data with no test split, and this has one. To keep identities for choosing settings, "
            "use the setting `validation` in a sweep."
        )
    if not amount:
        return manifest
    annotations, notes = list(dict.fromkeys(manifest.train)), list(manifest.notes)
    if manifest.is_unsplit:
        counts = Counter(annotation.identity for annotation in annotations)
        if singletons := sorted(identity for identity, count in counts.items() if count == 1):
            notes.append(
                f"Left out {len(singletons):,} identities with one image, which nothing can match: "
                f"{format_truncated_list(singletons)}."
            )
            annotations = [annotation for annotation in annotations if counts[annotation.identity] > 1]
    images = _build_label_table(annotations) if scanned is None else scanned
    try:
        identities = select_holdout_identities(images, amount, manifest.min_frame_gap)
    except UserError as error:  # The notes say what was filtered out, which is often the cause.
        raise UserError(escape_surrogates("\n".join([str(error), *notes]))) from None
    train = [annotation for annotation in annotations if annotation.identity not in identities]
    pool = [annotation for annotation in annotations if annotation.identity in identities]
    name = "test" if manifest.is_unsplit else HOLDOUT_SPLIT
    notes.append(
        f"The split '{name}' is {len(identities):,} identities that reid held out of training. Its scores cannot be "
        "compared with published ones."
    )
    if manifest.min_frame_gap:
        sequences = {annotation.sequence for annotation in pool}
        if sequences.isdisjoint(annotation.sequence for annotation in train):
            notes.append(f"It consists of whole sequences: {format_truncated_list(sorted(sequences))}.")
        else:
            notes.append("There are too few sequences to hold out whole ones, so it shares backgrounds with training.")
    return replace(manifest, train=train, splits=manifest.splits | {name: SplitManifest(pool=pool)}, notes=notes)


def _build_label_table(annotations: list[ImageAnnotation]) -> pa.Table:
    # An identity whose name is not UTF-8 is escaped here, and rejected with its files when they are scanned.
    columns = {
        "hash": np.arange(len(annotations)),
        "frame": pa.array(map(attrgetter("frame"), annotations), pa.int64()),
    }
    for name in ("identity", "camera", "track", "sequence"):
        values = list(map(attrgetter(name), annotations))
        escaped = {value: escape_surrogates(value) for value in set(values)}
        columns[name] = pa.array(list(map(escaped.get, values)), pa.string())
    return pa.table(columns)


def list_partitions(manifest: DatasetManifest) -> dict[str, list[ImageAnnotation]]:
    """Return the annotations of `manifest` under "train", "val" and "test", the values of the index's `split`."""
    partitions: dict[str, list[ImageAnnotation]] = {"train": manifest.train, "val": [], "test": []}
    for split in manifest.splits.values():
        partitions["val" if split.is_validation else "test"] += split
    return partitions


def find_shared_identities(partitions: dict[str, list[ImageAnnotation]]) -> list[str]:
    """Return a problem for each pair of `partitions` that have identities in common."""
    identities = {name: {annotation.identity for annotation in partition} for name, partition in partitions.items()}
    return [
        f"Identities in both {_PARTITION_NAMES[first]} and {_PARTITION_NAMES[second]} would inflate the scores: "
        f"{format_truncated_list(shared, 20)}. Keep each on one side, or give different vehicles different identities."
        for first, second in combinations(identities, 2)
        if (shared := sorted(identities[first] & identities[second]))
    ]
