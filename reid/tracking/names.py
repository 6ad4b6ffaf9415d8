"""Metric names. Within an experiment, one name always stands for one loss, or for one set of test images."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from reid.evaluation.metrics import format_metric_prefix
from reid.storage.hashing import compute_fingerprint
from reid.sweep_results.sweep_record import PlannedEvaluation, SweepRecord
from reid.tracking import tags

MAX_NAME_LENGTH = 200  # MLflow allows 250 characters, including what is put around the name.
_VALID_NAME = re.compile(r"[\w-]+([./ ][\w-]+)*")


@cache
def escape_metric_name(name: str) -> str:
    """Return `name` if MLflow accepts it. Otherwise replace characters, and append a digest that keeps it distinct."""
    if len(name) <= MAX_NAME_LENGTH and _VALID_NAME.fullmatch(name):
        return name
    readable = "/".join(re.sub(r"[^\w-]", "_", part) or "_" for part in name[:MAX_NAME_LENGTH].split("/"))
    return f"{readable}-{compute_fingerprint(name)[:6]}"


class EvaluationNames:
    """Gives each evaluation of a sweep its metric prefix, such as `vru/small/fog`.

    The first evaluation to use a prefix keeps it, which an experiment tag records. Another with the same labels but
    other images or another protocol gets a longer prefix. If the sweep has several at once, none gets the short one.

    Attributes:
        new_tags: The experiment tags that record the prefixes that were first used by this sweep.
    """

    def __init__(self, record: SweepRecord, experiment_tags: Mapping[str, str]) -> None:
        self._evaluations: dict[str, dict[str, PlannedEvaluation]] = defaultdict(dict)  # By prefix and fingerprint.
        for point in record.cells:
            for evaluation in point.evaluations:
                self._evaluations[format_metric_prefix(evaluation.labels)][evaluation.fingerprint] = evaluation
        self.new_tags: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        for prefix, evaluations in self._evaluations.items():
            key = tags.EVALUATION_PREFIX + compute_fingerprint(prefix)
            if key not in experiment_tags and len(evaluations) == 1:
                (self.new_tags[key],) = evaluations
            holder = experiment_tags.get(key) or self.new_tags.get(key)
            for fingerprint, evaluation in evaluations.items():
                conditions = dict.fromkeys(evaluation.conditions or ())
                name = prefix if fingerprint == holder else "/".join([prefix, *conditions, fingerprint])
                self._names[prefix, fingerprint] = escape_metric_name(name)

    def get_name(self, evaluation: PlannedEvaluation) -> str:
        return self._names[format_metric_prefix(evaluation.labels), evaluation.fingerprint]

    def is_ambiguous(self, evaluation: PlannedEvaluation) -> bool:
        """Return whether the sweep has another evaluation with the labels of `evaluation`."""
        return len(self._evaluations[format_metric_prefix(evaluation.labels)]) > 1
