"""The labels that decide which images of a dataset are true matches."""

import numpy as np
import pyarrow as pa

from reid.data.dataset import Dataset
from reid.data.protocol import RetrievalProtocol, encode_exclusion_groups, encode_frames, encode_labels
from reid.evaluation.ranking import RetrievalLabels

# By split fingerprint. A sweep asks once per trial and evaluation, and each answer reads the dataset index.
_relabeled_copy_cache: dict[str, bool] = {}


def build_labels(index: pa.Table, protocol: RetrievalProtocol) -> RetrievalLabels:
    """Return labels for every row of the dataset `index`. Under any rule, images with equal bytes never match."""
    return RetrievalLabels(
        identities=encode_labels(index["identity"]),
        exclusion_groups=encode_exclusion_groups(index, protocol.rule),
        frames=encode_frames(index) if protocol.rule == "frame" else None,
        image_ids=encode_labels(index["hash"]),
        min_frame_gap=protocol.min_frame_gap,
    )


def has_relabeled_copies(dataset: Dataset, split: str) -> bool:
    """Return whether `split` lists an image twice under one identity, with a different camera or track."""
    record = dataset.record.splits[split]
    if record.rule == "image":
        return False
    if record.fingerprint not in _relabeled_copy_cache:
        protocol = dataset.get_protocol(split)
        images = dataset.index.take(protocol.rows)
        copies = np.unique(
            encode_labels(images["identity"]) << 32 | encode_labels(images["hash"]), return_inverse=True
        )[1]
        relabeled_copies = np.unique(copies << 32 | encode_exclusion_groups(images, protocol.rule))
        _relabeled_copy_cache[record.fingerprint] = bool(len(relabeled_copies) > copies.max() + 1)
    return _relabeled_copy_cache[record.fingerprint]
