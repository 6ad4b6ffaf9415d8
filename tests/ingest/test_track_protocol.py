"""The frame-gap protocol, and hold-outs by sequence."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reid.data.dataset import Dataset
from reid.data.holdout import select_holdout_identities
from reid.data.protocol import QueryGallerySplit, RetrievalProtocol, count_unmatched_queries
from reid.evaluation.labels import build_labels
from reid.evaluation.ranking import rank_queries
from tests.ingest.tracking_data import import_tracks, list_boxes, write_boxes, write_frames


@pytest.fixture
def flights(tmp_path):
    for index in range(5):
        write_frames(tmp_path / f"flights/{index}", index)
        write_boxes(tmp_path / f"flights/{index}.txt", list_boxes())
    return tmp_path / "flights"


def test_frame_rule_ranks_only_matches_beyond_gap(flights, workspace_root):
    import_tracks(flights).check()
    dataset = Dataset.open(workspace_root, "tracks")
    protocol = dataset.get_protocol("test")
    ((query, gallery),) = protocol.draws
    assert (len(query), len(gallery)) == (9, 24)
    # A model that only recognizes the background ranks by time, whatever the vehicle.
    frames, labels = dataset.index["frame"].to_numpy(), build_labels(dataset.index, protocol)
    gaps = np.abs(frames[query, None] - frames[gallery])
    metrics = rank_queries(
        lambda rows: torch.tensor(gaps[rows]).float(),
        labels.select_rows(query),
        labels.select_rows(gallery),
        torch.device("cpu"),
    )
    is_same = labels.identities[query, None] == labels.identities[gallery]
    assert metrics.first_rank.tolist() == (1 + (~is_same & (gaps <= 3)).sum(1)).tolist()


def test_frame_gap_changes_test_fingerprint_but_not_training(flights, workspace_root):
    import_tracks(flights).check()
    import_tracks(flights, "--min-frame-gap", 4, name="wider").check()
    first, second = (Dataset.open(workspace_root, name).record for name in ("tracks", "wider"))
    assert first.train_fingerprint == second.train_fingerprint
    assert first.splits["test"].fingerprint != second.splits["test"].fingerprint
    message = import_tracks(flights, "--frame-stride", 2, "--min-frame-gap", 7, name="too-wide").user_error
    assert "Lower --min-frame-gap" in message and "60 between sampled frames" in message


def test_holdout_and_validation_take_whole_sequences(flights, workspace_root):
    import_tracks(flights).check()
    dataset = Dataset.open(workspace_root, "tracks").with_validation(0.25)
    parts = [dataset.train_rows, dataset.get_protocol("validation").rows, dataset.get_protocol("test").rows]
    sequences = [set(dataset.index["sequence"].take(rows).to_pylist()) for rows in parts]
    assert (list(map(len, sequences)), len(set.union(*sequences))) == ([3, 1, 1], 5)
    assert dataset.get_protocol("validation").min_frame_gap == 3


@pytest.mark.parametrize("large_sequence", range(4))
def test_select_holdout_identities_avoids_sequence_with_most_vehicles(large_sequence):
    entries = [
        {"identity": f"{sequence}/{track}", "sequence": str(sequence), "frame": frame, "camera": "", "track": ""}
        for sequence in range(4)
        for track in range(80 if sequence == large_sequence else 5)
        for frame in (1, 50)
    ]
    images = pa.Table.from_pylist(entries).append_column("hash", pa.array(range(len(entries))))
    holdout = select_holdout_identities(images, 0.2, min_frame_gap=30)
    assert {identity.partition("/")[0] for identity in holdout} == set("0123") - {str(large_sequence)}


@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=2, max_size=12),
    st.sampled_from(["camera", "track", "image", "frame"]),
)
def test_count_unmatched_queries_matches_pairwise_definition(labels, rule):
    entries = [
        {
            "identity": str(identity),
            "camera": str(group),
            "track": str(group or ""),
            "hash": str(digest),
            "frame": frame,
        }
        for identity, group, digest, frame in labels
    ]

    def is_match(first, second):
        is_excluded = {
            "camera": first["camera"] == second["camera"],
            "track": first["track"] == second["track"] != "",
            "image": False,
            "frame": abs(first["frame"] - second["frame"]) < 2,
        }[rule]
        return first["identity"] == second["identity"] and first["hash"] != second["hash"] and not is_excluded

    query, gallery = np.arange(0, len(entries), 2), np.arange(1, len(entries))
    protocol = RetrievalProtocol([QueryGallerySplit(query, gallery)], rule, 2 if rule == "frame" else 0)
    expected = sum(not any(is_match(entries[row], entries[other]) for other in gallery) for row in query)
    assert count_unmatched_queries(pa.Table.from_pylist(entries), protocol) == expected
