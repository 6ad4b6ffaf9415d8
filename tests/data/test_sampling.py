import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reid.data.sampling import CrossCameraSampler, PKSampler, ShuffleSampler, TrainingLabels

IMAGE_COUNTS = st.lists(st.integers(1, 12), min_size=3, max_size=9)


def create_labels(image_counts, camera_count=1):
    identities = np.random.default_rng(0).permutation(np.repeat(np.arange(len(image_counts)), image_counts))
    return TrainingLabels(identities, np.arange(len(identities)) % camera_count)


def assert_p_by_k(labels, batch, p, k):
    groups = labels.identities[batch].reshape(p, k)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == p


@given(IMAGE_COUNTS, st.integers(2, 4), st.integers(0, 99))
def test_pk_sampler_uses_each_image_once_until_too_few_identities_remain(image_counts, k, seed):
    labels = create_labels(image_counts)
    batches = PKSampler(3, k)(labels, np.random.default_rng(seed))
    for batch in batches:
        assert_p_by_k(labels, batch, 3, k)
    used = np.concatenate(batches)
    used_without_replacement = used[np.array(image_counts)[labels.identities[used]] >= k]
    assert len(set(used_without_replacement)) == len(used_without_replacement)
    groups_left = (
        np.maximum(np.array(image_counts) // k, 1)
        - np.bincount(labels.identities[used], minlength=len(image_counts)) // k
    )
    assert groups_left.min() >= 0
    assert (groups_left > 0).sum() < 3


@given(IMAGE_COUNTS, st.integers(1, 3), st.integers(0, 99))
def test_cross_camera_sampler_pairs_anchor_with_other_cameras(image_counts, camera_count, seed):
    labels = create_labels(image_counts, camera_count)
    batches = CrossCameraSampler(3, 4)(labels, np.random.default_rng(seed))
    assert len(batches) == max(1, sum(image_counts) // 12)
    for batch in batches:
        assert_p_by_k(labels, batch, 3, 4)
        for anchor, *others in batch.reshape(3, 4):
            same_identity = np.flatnonzero(labels.identities == labels.identities[anchor])
            if len(set(labels.cameras[same_identity])) > 1:
                assert labels.cameras[anchor] not in labels.cameras[others]
            elif len(same_identity) > 1:
                assert anchor not in others


def test_shuffle_sampler_keeps_partial_last_batch():
    batches = ShuffleSampler(4)(create_labels([5, 5]), np.random.default_rng(0))
    assert [len(batch) for batch in batches] == [4, 4, 2]
    assert sorted(np.concatenate(batches)) == list(range(10))
