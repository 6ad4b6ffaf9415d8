import json
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from reid.losses import (
    centre,
    cross_entropy,
    hardest_triplets,
    soft_nearest_neighbour,
    sparse_pairwise,
    spatial_alignment,
    supervised_contrastive,
    triplet,
)
from tests.helpers import REFERENCE

REFERENCE_VALUES = json.loads((REFERENCE / "losses.json").read_text())


def compute_supcon(images, texts, labels, direction):
    terms = {"i2t": supervised_contrastive(images, texts, labels), "t2i": supervised_contrastive(texts, images, labels)}
    return terms.get(direction, sum(terms.values()))


def compute_alignment(maps, query_weight, query_bias, key_weight, key_bias, labels, mode):
    queries = F.conv2d(maps, query_weight[..., None, None], query_bias)
    keys = F.conv2d(maps, key_weight[..., None, None], key_bias)
    terms = dict(zip(("pos", "neg"), spatial_alignment(maps, queries, keys, labels), strict=True))
    return terms.get(mode, sum(terms.values()))


LOSS_FUNCTIONS = {
    "adasp": lambda x, labels, variant, temperature: sparse_pairwise(x, labels, temperature, variant),
    "triplet": lambda x, labels, margin, normalize: triplet(F.normalize(x) if normalize else x, labels, margin),
    "cross_entropy": lambda x, labels, epsilon, spread: cross_entropy(x, labels, epsilon, spread),
    "supcon": compute_supcon,
    "spatial_alignment": compute_alignment,
}


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("case", REFERENCE_VALUES["cases"], ids=lambda case: case["name"])
def test_loss_value_and_gradient_norm_match_authors(case, precision):
    dtype, tolerance = getattr(torch, precision), REFERENCE_VALUES["tolerance"][f"{precision}_rtol"]
    inputs = [
        torch.tensor(REFERENCE_VALUES["inputs"][name], dtype=dtype, requires_grad=True) for name in case["inputs"]
    ]
    value = LOSS_FUNCTIONS[case["loss"]](
        *inputs, torch.tensor(REFERENCE_VALUES["inputs"][case["labels"]]), **case["params"]
    )
    assert value.item() == pytest.approx(case["value"], rel=tolerance)
    for name, gradient in zip(case["inputs"], torch.autograd.grad(value, inputs, materialize_grads=True), strict=True):
        assert gradient.norm().item() == pytest.approx(case["grad_norm"][name], rel=tolerance), name


LABELS = st.lists(st.integers(0, 3), min_size=2, max_size=9).filter(lambda labels: len(set(labels)) > 1)
SEEDS = st.integers(0, 99)
few_examples = settings(max_examples=15)


def create_features(*shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) + 1


def logsumexp(values):
    return sum(value.exp() for value in values).log()


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values)


def compute_cosine(first, second):
    return first @ second / (first.norm() * second.norm())


def assert_same_value_and_gradients(vectorized, loop, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    results = []
    for function in (vectorized, loop):
        value = function(*inputs) + 0 * inputs[0].sum()  # A loop with no terms returns a constant.
        results.append((value, *torch.autograd.grad(value, inputs, materialize_grads=True)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@few_examples
@pytest.mark.parametrize("positive", ["adasp", "sp-h", "sp-lh"])
@given(labels=LABELS, seed=SEEDS)
def test_sparse_pairwise_matches_loop(positive, labels, seed):
    temperature = 0.1

    def compute_with_loop(features):
        logits = [[compute_cosine(first, second) / temperature for second in features] for first in features]
        terms = []
        for identity in set(labels):
            members = [index for index, label in enumerate(labels) if label == identity]
            others = [index for index, label in enumerate(labels) if label != identity]
            negative = temperature * logsumexp(logits[i][j] for i in members for j in others)
            hardest = -temperature * logsumexp(-logits[i][j] for i in members for j in members)
            least_hard = temperature * logsumexp(-logsumexp(-logits[i][j] for j in members) for i in members)
            blend = (2 * hardest * least_hard / (hardest + least_hard)).item() if hardest >= 0 else 0
            blend = {"sp-h": 1, "sp-lh": 0}.get(positive, blend)
            terms.append(((negative - blend * hardest - (1 - blend) * least_hard) / temperature).exp().log1p())
        return compute_mean(terms)

    assert_same_value_and_gradients(
        lambda features: sparse_pairwise(features, torch.tensor(labels), temperature, positive),
        compute_with_loop,
        create_features(len(labels), 4, seed=seed),
    )


@few_examples
@given(LABELS, SEEDS, st.sampled_from([0.3, None]), st.booleans())
def test_triplet_matches_loop(labels, seed, margin, squared):
    def compute_with_loop(features):
        terms = []
        for anchor, anchor_label in zip(features, labels, strict=True):
            distances = [(anchor - other).norm() ** (2 if squared else 1) for other in features]
            positives = [distance for distance, label in zip(distances, labels, strict=True) if label == anchor_label]
            negatives = [distance for distance, label in zip(distances, labels, strict=True) if label != anchor_label]
            gap = max(positives) - min(negatives)
            terms.append(gap.exp().log1p() if margin is None else (gap + margin).clamp(min=0))
        return compute_mean(terms)

    assert_same_value_and_gradients(
        lambda features: triplet(features, torch.tensor(labels), margin, squared),
        compute_with_loop,
        create_features(len(labels), 4, seed=seed),
    )


def test_hardest_triplets_uses_only_usable_pairs():
    labels = torch.tensor([0, 0, 1, 1])
    distances = torch.tensor([[0.0, 3, 1, 2], [3, 0, 4, 4], [1, 4, 0, 5], [2, 4, 5, 0]], requires_grad=True)
    usable = torch.tensor([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]]).bool()
    assert_same_value_and_gradients(
        lambda distances: hardest_triplets(distances, labels, None, usable),
        lambda distances: (distances[0, 1] - distances[0, 3]).exp().log1p(),
        distances,
    )
    assert hardest_triplets(distances, labels, None, usable & False) == 0


@few_examples
@given(LABELS, SEEDS, st.sampled_from(["all", "others"]))
def test_cross_entropy_matches_loop(labels, seed, spread):
    true_probability, other_probability = (0.8 + 0.2 / 4, 0.2 / 4) if spread == "all" else (0.8, 0.2 / 3)

    def compute_with_loop(logits):
        return compute_mean(
            sum((true_probability if k == label else other_probability) * (logsumexp(row) - row[k]) for k in range(4))
            for row, label in zip(logits, labels, strict=True)
        )

    assert_same_value_and_gradients(
        lambda logits: cross_entropy(logits, torch.tensor(labels), 0.2, spread),
        compute_with_loop,
        create_features(len(labels), 4, seed=seed),
    )


@few_examples
@given(LABELS, SEEDS)
def test_supervised_contrastive_matches_loop(labels, seed):
    def compute_with_loop(anchors, others):
        terms = []
        for anchor, anchor_label in zip(anchors, labels, strict=True):
            positives = [other for other, label in zip(others, labels, strict=True) if label == anchor_label]
            log_total = logsumexp(anchor @ other for other in others)
            terms.append(compute_mean(log_total - anchor @ other for other in positives))
        return compute_mean(terms)

    assert_same_value_and_gradients(
        lambda anchors, others: supervised_contrastive(anchors, others, torch.tensor(labels)),
        compute_with_loop,
        *create_features(2, len(labels), 4, seed=seed),
    )


@few_examples
@given(LABELS, SEEDS)
def test_centre_matches_loop(labels, seed):
    def compute_with_loop(features):
        rows = list(zip(features, labels, strict=True))
        centers = {identity: compute_mean(row for row, label in rows if label == identity) for identity in labels}
        return compute_mean((row - centers[label]).square().sum() for row, label in rows)

    assert_same_value_and_gradients(
        lambda features: centre(features, torch.tensor(labels)),
        compute_with_loop,
        create_features(len(labels), 4, seed=seed),
    )


@few_examples
@given(LABELS, SEEDS)
def test_soft_nearest_neighbour_matches_loop(labels, seed):
    counted = torch.rand(len(labels), generator=torch.Generator().manual_seed(seed)) < 0.7
    indices = counted.nonzero().flatten().tolist()

    def compute_with_loop(features):
        distances = {(i, j): (1 - compute_cosine(features[i], features[j])) ** 2 for i, j in product(indices, indices)}
        losses = []
        for temperature in torch.logspace(-2, 1, 13, dtype=torch.float64):
            terms = []
            for i in indices:
                logits = {j: -distances[i, j] / temperature for j in indices if j != i}
                if positives := [logit for j, logit in logits.items() if labels[j] == labels[i]]:
                    terms.append(logsumexp(logits.values()) - logsumexp(positives))
            losses.append(compute_mean(terms or [0]))
        return min(losses)

    assert_same_value_and_gradients(
        lambda features: soft_nearest_neighbour(features, torch.tensor(labels), counted),
        compute_with_loop,
        create_features(len(labels), 4, seed=seed),
    )


@pytest.mark.parametrize("term", [0, 1])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [2, 0, 2, 1, 2]])
def test_spatial_alignment_matches_loop(labels, term):
    def compute_best_matches(first, second):
        return torch.stack([max(row @ column for column in second.flatten(1).T) for row in first.flatten(1).T])

    def compute_with_loop(maps, queries, keys):
        positive_cosines, negative_cosines = [], []
        for anchor, anchor_label in enumerate(labels):
            responses = [compute_best_matches(other, maps[anchor]) for other in maps]
            pairs = list(zip(responses, labels, strict=True))
            attention = compute_best_matches(queries[anchor], keys[anchor])
            positive_cosines += [compute_cosine(row, attention) for row, label in pairs if label == anchor_label]
            negatives = [row for row, label in pairs if label != anchor_label]
            negative_cosines += [compute_cosine(*pair) for pair in product(negatives, negatives)]
        return 1 - compute_mean([positive_cosines, negative_cosines][term])

    assert_same_value_and_gradients(
        lambda *tensors: spatial_alignment(*tensors, torch.tensor(labels))[term],
        compute_with_loop,
        *create_features(3, len(labels), 3, 2, 2, seed=0),
    )


def test_losses_compute_in_float32_under_autocast():
    def compute_losses(features):
        return [
            triplet(features, labels),
            sparse_pairwise(features, labels, 0.05),
            supervised_contrastive(features, features.flip(0), labels),
        ]

    features, labels = (100 * create_features(8, 4, seed=0)).bfloat16(), torch.arange(8) // 2
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = compute_losses(features)
    assert under_autocast == compute_losses(features.float())
