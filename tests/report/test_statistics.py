import numpy as np
import pytest
from scipy import stats

from reid.report.statistics import ScoreSample, apply_holm_correction

REPETITIONS = 1500


def simulate_sample(rng, seed_count, query_counts, seed_std, vehicle_effects):
    """Simulate queries whose success probability varies around 70% by seed and by vehicle."""
    probabilities = (0.7 + vehicle_effects + rng.normal(0, seed_std, (seed_count, 1))).clip(0, 1)
    total = query_counts.sum()
    return ScoreSample(100 * rng.binomial(query_counts, probabilities) / total, query_counts / total)


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize(("seed_std", "vehicle_count"), [(0, 100), (0.01, 100), (0.03, 100), (0.04, 400), (0.02, 20)])
def test_interval_covers_true_value(seed_count, seed_std, vehicle_count):
    rng, covered_counts = np.random.default_rng(seed_count), np.zeros(2)
    for _ in range(REPETITIONS):
        query_counts, effects = rng.integers(1, 12, vehicle_count), rng.uniform(-0.2, 0.2, vehicle_count)
        first = simulate_sample(rng, seed_count, query_counts, seed_std, effects)
        second = simulate_sample(rng, seed_count, query_counts, seed_std / 2, effects - 0.05)
        cases = ((first.estimate, 70), (first.estimate_difference(second), 5))
        covered_counts += [abs(estimate.value - expected) <= estimate.margin for estimate, expected in cases]
    assert (covered_counts / REPETITIONS >= 0.93).all()
    assert (covered_counts < REPETITIONS).all()


def test_ratio_interval_covers_true_ratio():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(REPETITIONS):
        query_counts, effects = rng.integers(1, 12, 100), rng.uniform(-0.2, 0.2, 100)
        clean = simulate_sample(rng, 3, query_counts, 0.02, effects)
        corrupted = simulate_sample(rng, 3, query_counts, 0.02, effects - 0.35)
        ratio = corrupted.divide_by(clean).estimate
        assert ratio.value == pytest.approx(corrupted.estimate.value / clean.estimate.value)
        covered_count += abs(ratio.value - 0.5) <= ratio.margin
    assert 0.93 <= covered_count / REPETITIONS < 1


def test_interval_with_seed_variance_only_equals_student_interval():
    scores = np.array([70.0, 72, 77])
    for sample in (
        ScoreSample(np.outer(scores, [0.25, 0.75]), np.array([0.25, 0.75])),
        ScoreSample.from_seed_scores(scores),
    ):
        assert sample.estimate.margin == pytest.approx(stats.t.ppf(0.975, 2) * stats.sem(scores))
        assert sample.estimate.p_value == pytest.approx(stats.ttest_1samp(scores, 0).pvalue)
        assert sample.standard_deviation == pytest.approx(stats.tstd(scores))


def test_interval_is_clipped_to_percent_range():
    low, high = (ScoreSample.from_seed_scores(scores).estimate for scores in ([1, 3, 20], [99, 97, 80]))
    assert low.get_interval() == pytest.approx((0, 8 + low.margin))
    assert high.get_interval() == pytest.approx((92 - high.margin, 100))


def test_difference_with_one_seed_equals_paired_t_test():
    rng, fractions = np.random.default_rng(0), np.full(30, 1 / 30)
    first = rng.uniform(0, 100, 30)
    second = first - rng.normal(1, 3, 30)
    difference = ScoreSample(first[None] / 30, fractions).estimate_difference(ScoreSample(second[None] / 30, fractions))
    assert difference.p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert not difference.includes_seed_variance


def test_difference_with_seed_variance_only_equals_welch_test():
    first, second = [70.0, 72, 77], [60.0, 69, 64, 66, 61]
    difference = ScoreSample.from_seed_scores(first).estimate_difference(ScoreSample.from_seed_scores(second))
    assert difference.p_value == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue)


def test_difference_of_identical_samples_is_zero():
    sample = ScoreSample(np.full((3, 4), 25.0), np.full(4, 0.25))
    difference = sample.estimate_difference(sample)
    assert (difference.p_value, difference.margin) == (1, 0)


def test_holm_correction_matches_worked_example():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    assert apply_holm_correction([0.04, 0.01], family_size=10) == pytest.approx([0.36, 0.1])
    assert apply_holm_correction([]) == []
