"""Selects identities to hold out of training, deterministically and without leaking images."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reid.data.protocol import (
    ExclusionRule,
    compute_ranges,
    encode_exclusion_groups,
    encode_frames,
    encode_labels,
    select_exclusion_rule,
)
from reid.errors import UserError
from reid.storage.hashing import compute_fingerprint

MIN_IDENTITIES = 2  # On each side of a hold-out.
MIN_SEQUENCES = 3  # With fewer, tracking data is split by identity.


def select_holdout_identities(images: pa.Table, amount: float, min_frame_gap: int = 0) -> set[str]:
    """Return the identities to hold out of `images`.

    Identities that share a byte-identical image stay on one side, and so do those of a sequence if there are enough
    sequences. The size of the result can therefore differ from the requested one.

    Args:
        images: The columns `identity`, `camera`, `track` and `hash`; for tracking data also `sequence` and `frame`.
        amount: A fraction of the identities if below 1, and otherwise a count.
        min_frame_gap: That of the "frame" exclusion rule, or 0 if `images` is not tracking data.
    """
    identities = images["identity"].unique().to_pylist()
    if amount >= 1 and amount != int(amount):
        raise UserError(f"Cannot hold out {amount} identities. Give a fraction below 1, or a whole number.")
    requested_count = max(MIN_IDENTITIES, round(amount * len(identities)) if amount < 1 else int(amount))
    failure = f"Cannot hold out {requested_count:,} of {len(identities):,} identities"
    if len(identities) - requested_count < MIN_IDENTITIES:
        raise UserError(f"{failure}: training needs at least {MIN_IDENTITIES}.")
    rule = select_exclusion_rule(images, min_frame_gap)
    matchable = _find_matchable_identities(images, rule, min_frame_gap)
    if len(matchable) < (MIN_IDENTITIES if min_frame_gap else requested_count):
        raise UserError(f"{failure}: only {len(matchable):,} {_format_match_requirement(rule, min_frame_gap)}")

    if min_frame_gap and (holdout := _select_sequences(images, matchable, requested_count)):
        return holdout
    groups = _group_identities(images, ["hash"])
    holdout = set()
    for identity in matchable:
        if len(holdout) + len(groups[identity]) <= requested_count:
            holdout |= groups[identity]
    if len(holdout) < MIN_IDENTITIES:
        holdout |= min((groups[identity] for identity in matchable if identity not in holdout), key=len)
    if len(identities) - len(holdout) < MIN_IDENTITIES:
        raise UserError(
            f"{failure}: {len(holdout):,} of them are linked by byte-identical images, which must stay on one side. "
            "File each image under one identity."
        )
    return holdout


def _find_matchable_identities(images: pa.Table, rule: ExclusionRule, min_frame_gap: int) -> list[str]:
    """Return the identities that have a true match under `rule`, in the pseudorandom order of selection."""
    identities = images["identity"].unique().to_pylist()
    values = encode_frames(images) if rule == "frame" else encode_exclusion_groups(images, rule)
    minima, maxima = compute_ranges(encode_labels(images["identity"]), values, len(identities))
    matchable = [identities[index] for index in np.flatnonzero(maxima - minima >= max(1, min_frame_gap))]
    return sorted(matchable, key=lambda identity: compute_fingerprint("hold out", identity))


def _format_match_requirement(rule: ExclusionRule, min_frame_gap: int) -> str:
    if rule == "frame":
        return f"have two boxes {min_frame_gap:,} or more frames apart. Lower --min-frame-gap or --frame-stride."
    hint = "" if rule == "image" else f" To count matches within one {rule}, import with `--column {rule}=`."
    return f"are seen in more than one {rule}, which a match requires.{hint}"


def _select_sequences(images: pa.Table, matchable: list[str], requested_count: int) -> set[str]:
    """Return the identities of whole sequences, about `requested_count` of them; none if no such split is usable."""
    groups = _group_identities(images, ["hash", "sequence"])
    if len({min(group) for group in groups.values()}) < MIN_SEQUENCES:
        return set()
    candidates = list(dict.fromkeys(groups[identity] for identity in matchable))
    holdout: set[str] = set()
    for group in candidates:
        if abs(len(holdout) + len(group) - requested_count) < abs(len(holdout) - requested_count):
            holdout |= group
    for group in sorted(candidates, key=len):
        if len(holdout.intersection(matchable)) < MIN_IDENTITIES:
            holdout |= group
    is_usable = len(holdout) <= min(max(len(groups) // 2, 2 * requested_count), len(groups) - MIN_IDENTITIES)
    return holdout if is_usable else set()


def _group_identities(images: pa.Table, columns: list[str]) -> dict[str, frozenset[str]]:
    """Map each identity to its connected component, where sharing a value in one of `columns` links identities."""
    identities = images["identity"].unique().to_pylist()
    parents = list(range(len(identities)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    codes = encode_labels(images["identity"])
    for column in columns:
        values = encode_labels(images[column])
        first_rows = np.unique(values, return_index=True)[1]
        for link in np.unique(codes << 32 | codes[first_rows][values]).tolist():
            parents[find_root(link >> 32)] = find_root(link & 0xFFFFFFFF)
    members = defaultdict(list)
    for index, identity in enumerate(identities):
        members[find_root(index)].append(identity)
    return {identity: group for group in map(frozenset, members.values()) for identity in group}


def find_identical_rows(index: pa.Table, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return those `rows` of `index` whose image is byte-identical to one in `other_rows`."""
    hashes = index["hash"]
    return rows[pc.is_in(hashes.take(rows), hashes.take(other_rows).combine_chunks()).to_numpy()]
