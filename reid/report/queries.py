"""Per-query results, reduced to the per-vehicle samples that intervals are computed from."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reid.report.statistics import ScoreSample
from reid.storage.paths import StoragePath

CMC_RANK_COUNT = 20


class QuerySet:
    """The queries of one protocol that have a true match. Every array has one entry for each of them.

    Attributes:
        indices: Their rows in a per-query result file.
        dataset_rows: Their rows in the dataset index.
        weights: They sum to 1, and every query-gallery draw has the same total.
        vehicles: Identities, encoded as consecutive integers.
        sizes: The square root of the crop's area, in pixels.
    """

    def __init__(self, file: StoragePath) -> None:
        table = file.read_table(["draw", "row", "identity", "brightness", "width", "height", "first_rank"])
        self.indices = np.flatnonzero(table["first_rank"].to_numpy())
        table = table.take(self.indices)
        draws = table["draw"].to_numpy()
        self.dataset_rows = table["row"].to_numpy()
        self.weights = 1 / (np.bincount(draws)[draws] * len(np.unique(draws)))
        self.is_in_first_draw = draws == 0
        self.vehicles = table["identity"].combine_chunks().dictionary_encode().indices.to_numpy()
        self.brightness = table["brightness"].to_numpy()
        self.sizes = np.sqrt(table["width"].to_numpy().astype(float) * table["height"].to_numpy()).round().astype(int)

    @cached_property
    def whole(self) -> "QuerySubset":
        return QuerySubset(self, "all", np.arange(len(self.indices)))

    def partition(self, class_indices: np.ndarray, class_names: Sequence[str]) -> list["QuerySubset"]:
        """Split the queries by `class_indices`, which index `class_names`. Empty classes are omitted."""
        members = ((name, np.flatnonzero(class_indices == index)) for index, name in enumerate(class_names))
        return [QuerySubset(self, name, indices) for name, indices in members if len(indices)]


class QuerySubset:
    """The queries at `indices` of a `QuerySet`. The gallery stays whole."""

    def __init__(self, queries: QuerySet, name: str, indices: np.ndarray) -> None:
        self.name, self.indices = name, indices
        self.weights = queries.weights[indices] / queries.weights[indices].sum()
        self.query_count = len(np.unique(queries.dataset_rows[indices]))
        self._vehicles = np.unique(queries.vehicles[indices], return_inverse=True)[1]
        self._query_fractions = np.bincount(self._vehicles, self.weights)

    @property
    def vehicle_count(self) -> int:
        return len(self._query_fractions)

    def build_sample(self, values: np.ndarray) -> ScoreSample:
        """Pool `values` by vehicle. They are fractions of shape (seeds, queries), for the whole `QuerySet`."""
        contributions = [np.bincount(self._vehicles, self.weights * row[self.indices]) for row in values]
        return ScoreSample(100 * np.array(contributions), self._query_fractions)


class QueryResults(NamedTuple):
    """The results of several seeds on one `QuerySet`. Each array has shape (seeds, queries)."""

    first_rank: np.ndarray
    average_precision: np.ndarray
    inp: np.ndarray

    @classmethod
    def load(cls, files: Iterable[StoragePath], queries: QuerySet) -> "QueryResults":
        """Read one per-query result file for each seed."""
        tables: list[pa.Table] = [file.read_table(list(cls._fields)) for file in files]
        return cls(*(np.array([table[name].to_numpy()[queries.indices] for table in tables]) for name in cls._fields))

    def get_values(self, metric: str) -> np.ndarray:
        """Return the per-query values whose mean is `metric`."""
        if metric.startswith("rank"):
            return self.first_rank <= int(metric.removeprefix("rank"))
        return {"mAP": self.average_precision, "mINP": self.inp}[metric]

    def compute_cmc(self, weights: np.ndarray) -> np.ndarray:
        """Return the cumulative matching curve in percent, averaged over seeds, with shape (CMC_RANK_COUNT,)."""
        ranks = np.minimum(self.first_rank, CMC_RANK_COUNT + 1)
        histograms = [np.bincount(row, weights, CMC_RANK_COUNT + 2) for row in ranks]
        return 100 * np.mean(histograms, axis=0)[1:-1].cumsum()
