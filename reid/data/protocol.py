"""Retrieval protocols: which images are queries, which are the gallery, and which matches are excluded."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reid.storage.hashing import compute_fingerprint

# A query's ranking excludes images of its own identity that have the same camera, the same track or the same bytes,
# or that are fewer than `min_frame_gap` frames away.
ExclusionRule = Literal["camera", "track", "image", "frame"]

QUERIES_PER_TRACK = 3  # Under the "frame" rule, so that long tracks do not dominate the scores.


class QueryGallerySplit(NamedTuple):
    """One draw of a protocol, as sorted rows of the dataset index."""

    query: np.ndarray
    gallery: np.ndarray


@dataclass(frozen=True)
class RetrievalProtocol:
    draws: list[QueryGallerySplit]
    rule: ExclusionRule
    min_frame_gap: int = 0  # Positive exactly if `rule` is "frame".

    @property
    def rows(self) -> np.ndarray:
        """The sorted rows that are a query or a gallery image in any draw."""
        return np.unique(np.concatenate([rows for draw in self.draws for rows in draw]))


def format_exclusion_rule(rule: str, min_frame_gap: int = 0) -> str:
    """Return the name of `rule` for tables and reports."""
    if rule == "frame":
        return f"frame gap {min_frame_gap:,}"
    return "no camera rule" if rule == "image" else f"{rule} rule"


def select_exclusion_rule(images: pa.Table, min_frame_gap: int = 0) -> ExclusionRule:
    """Return the strictest rule that the `camera` and `track` columns of `images` support."""
    if min_frame_gap:
        return "frame"
    if len(images["camera"].unique()) > 1:
        return "camera"
    return "track" if any(images["track"].unique().to_pylist()) else "image"


def encode_labels(column: pa.ChunkedArray) -> np.ndarray:
    """Return an int64 code for each value of `column`, numbered in order of first appearance."""
    return column.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)


def encode_exclusion_groups(index: pa.Table, rule: ExclusionRule) -> np.ndarray:
    """Return an int64 code for each row of `index`. Images of one identity match only if their codes differ."""
    if rule == "camera":
        return encode_labels(index["camera"])
    images = encode_labels(index["hash"])
    if rule != "track":
        return images
    has_track = pc.not_equal(index["track"], "").to_numpy()
    return np.where(has_track, encode_labels(index["track"]), len(index) + images)


def encode_frames(index: pa.Table) -> np.ndarray:
    """Return the int64 frame number of each row of `index`, or zeros if it is not tracking data.

    An identity of tracking data lies in one sequence, so its frame numbers are comparable.
    """
    return index["frame"].to_numpy() if "frame" in index.column_names else np.zeros(len(index), np.int64)


def compute_ranges(labels: np.ndarray, values: np.ndarray, label_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of `values` for each label, as (label_count,) arrays; +-inf if it has none."""
    minima, maxima = np.full(label_count, np.inf), np.full(label_count, -np.inf)
    np.minimum.at(minima, labels, values)
    np.maximum.at(maxima, labels, values)
    return minima, maxima


def sample_protocol(
    index: pa.Table, rows: np.ndarray, draw_count: int = 1, min_frame_gap: int = 0
) -> RetrievalProtocol:
    """Sample queries and gallery from `rows` of `index`. The result depends only on image hashes and labels.

    - "camera" and "track" rules: one query per identity and camera (or track); the gallery is all rows (VeRi-776).
    - "image" rule: the gallery is one image per identity, and the rest are queries (single-shot, as in VehicleID).
    - "frame" rule: one query per identity from each of QUERIES_PER_TRACK equal parts of its track, among the images
      that have a match at least `min_frame_gap` frames away; the gallery is all rows.
    """
    images = index.take(rows)
    rule = select_exclusion_rule(images, min_frame_gap)
    groups, is_candidate = encode_labels(images["identity"]), np.ones(len(rows), bool)
    if rule == "frame":
        frames = encode_frames(images)
        first, last = (ends[groups] for ends in compute_ranges(groups, frames, len(rows)))
        is_candidate = np.maximum(frames - first, last - frames) >= min_frame_gap
        groups = groups << 32 | (QUERIES_PER_TRACK * (frames - first) // (last - first + 1)).astype(np.int64)
    elif rule != "image":
        groups = groups << 32 | encode_exclusion_groups(images, rule)
    hashes = images["hash"].to_pylist()
    draws = []
    for draw_index in range(draw_count):
        order = np.argsort([compute_fingerprint("draw", draw_index, digest) for digest in hashes], kind="stable")
        order = order[is_candidate[order]]
        sampled_rows = np.sort(rows[order[np.unique(groups[order], return_index=True)[1]]])
        if rule == "image":
            draws.append(QueryGallerySplit(np.setdiff1d(rows, sampled_rows), sampled_rows))
        else:
            draws.append(QueryGallerySplit(sampled_rows, rows))
    return RetrievalProtocol(draws, rule, min_frame_gap)


def count_unmatched_queries(index: pa.Table, protocol: RetrievalProtocol) -> int:
    """Return the number of queries in the first draw of `protocol` that have no true match in its gallery."""
    query_count = len(protocol.draws[0].query)
    images = index.take(np.concatenate(protocol.draws[0]))
    identities = encode_labels(images["identity"])
    hashes = encode_labels(images["hash"])
    # A query's own group is a window of frames, or a window of width 1 in the codes of the exclusion groups.
    is_frame_rule = protocol.rule == "frame"
    positions = encode_frames(images) if is_frame_rule else encode_exclusion_groups(images, protocol.rule)
    radius = min(protocol.min_frame_gap - 1, 2**30) if is_frame_rule else 0

    def count_outside_window(labels: np.ndarray) -> np.ndarray:
        """For each query, count the gallery images that have its label and a position outside its window."""
        keys = (labels << 33) + positions
        query_keys, gallery_keys = keys[:query_count], np.sort(keys[query_count:])
        totals = np.bincount(labels[query_count:], minlength=len(labels))[labels[:query_count]]
        window_starts = np.searchsorted(gallery_keys, query_keys - radius, "left")
        return totals - (np.searchsorted(gallery_keys, query_keys + radius, "right") - window_starts)

    copies = np.unique(identities << 32 | hashes, return_inverse=True)[1]  # Identical bytes never match.
    return int((count_outside_window(identities) == count_outside_window(copies)).sum())
