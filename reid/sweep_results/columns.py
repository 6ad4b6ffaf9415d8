"""The column names of result tables. A sweep's axes are columns too, so settings must not have these names."""

from reid.evaluation.metrics import RetrievalMetrics

EVALUATION_COLUMNS = ("test_dataset", "split", "test_weather", "gallery_weather", "rerank")
SEARCH_COLUMNS = ("candidate", "rung", "epoch", "objective", "pruned")

# The columns of every results.csv. No setting may have one of these names.
RESULT_COLUMNS = frozenset(
    {"trial", "dataset", "method", "train_weather", "seed", *EVALUATION_COLUMNS, *RetrievalMetrics.model_fields}
)
# Columns that stand beside the axes in a search's results, in `reid status`, in a dry run and in a report's tables.
# No axis may have one of these names.
DERIVED_COLUMNS = frozenset(
    {*SEARCH_COLUMNS, "state", "images_per_second", "seconds_left", "failure", "action"}
    | {"label", "test_condition", "seeds", "planned_seeds", "vehicles"}
)
