"""The saved view of MLflow's UI that compares a sweep's runs: filtered, grouped over seeds, sorted, with charts."""

import base64
import json
import zlib
from collections import Counter
from typing import Any

from reid.sweep_results.sweep_record import SweepRecord
from reid.tracking import tags
from reid.tracking.names import EvaluationNames
from reid.utils.config import format_value

MAX_SCORE_COLUMNS = 16
MAX_CHART_ROWS = 25
MAX_COLLAPSED_GROUPS = 200  # Keeps the tag below MLflow's size limit.
MAX_NAME_COLUMN_PIXELS = 600
DATE_COLUMN_PIXELS = 50
TRAINING_CHARTS = {"loss/total": "Loss", "images_per_second": "Images per second", "lr": "Learning rate"}


def build_saved_view(record: SweepRecord, names: EvaluationNames, owner_token: str | None) -> str:
    """Return the value of the experiment tag that holds the view. `owner_token` limits it to one workspace."""
    run_counts = Counter(
        names.get_name(evaluation) for point in record.group_by_trial().values() for evaluation in point.evaluations
    )
    score_keys = [f"{name}/mAP" for name in run_counts][:MAX_SCORE_COLUMNS]
    if record.search:
        score_keys = ["search/score", *(f"search/rung_{rung}" for rung in range(1, record.search.rung_count + 1))]
    elif max(run_counts.values(), default=0) < len(record.group_by_trial()):
        # No test is shared by all runs, so they are sorted by each one's test in its own training weather.
        score_keys.insert(0, "mAP")
    else:
        score_keys.sort(key=lambda key: -run_counts[key.removesuffix("/mAP")])

    axes = _list_grouping_axes(record)
    filters = [f"tags.`{tags.CURRENT}` = 'true'"]
    if owner_token:
        filters.append(f"tags.`{tags.OWNER}` = '{owner_token}'")
    score_columns = [f"metrics.`{key}`" for key in score_keys]
    widths = {"attributes.`Run Name`": min(MAX_NAME_COLUMN_PIXELS, 170 + 100 * len(axes))}
    widths["runDateAndNestInfo"] = DATE_COLUMN_PIXELS  # This column cannot be hidden.
    widths |= {column: 30 + 7 * len(key) for key, column in zip(score_keys, score_columns, strict=True)}
    tag_columns = [f"tags.`{tags.PRUNED}`"] if record.search else []
    group_ids = dict.fromkeys(
        ",".join(f"param.{key}.{format_value(point.axes.get(key))}" for key in axes) for point in record.cells
    )
    state = {
        "searchFilter": " and ".join(filters),
        "orderByKey": score_columns[0],
        "orderByAsc": False,
        "selectedColumns": [*score_columns, *tag_columns, *(f"params.`{key}`" for key in (*axes, "seed"))],
        "columnOrder": [*widths, *tag_columns],
        "columnWidths": widths,
        "groupBy": {
            "aggregateFunction": "average",
            "groupByKeys": [{"mode": "param", "groupByData": key} for key in axes],
        },
        "groupsExpanded": dict.fromkeys(list(group_ids)[:MAX_COLLAPSED_GROUPS], False),
        "runsHiddenMode": "SHOW_ALL",
        "runListHidden": True,
        **_build_charts(record, score_keys, len(group_ids)),
    }
    compressed = base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()
    return json.dumps({"name": "reid comparison", "createdAt": 0, "state": f"deflate;{compressed}"})


def _list_grouping_axes(record: SweepRecord) -> list[str]:
    """Return `method`, `weather`, and every other axis that varies, except `seed`."""
    keys = dict.fromkeys(
        key for point in record.cells for key in point.axes if key not in ("method", "weather", "seed")
    )
    varying = (key for key in keys if len({format_value(point.axes.get(key)) for point in record.cells}) > 1)
    return ["method", "weather", *varying]


def _build_charts(record: SweepRecord, score_keys: list[str], group_count: int) -> dict[str, Any]:
    """Return the sections that come first. The UI appends a chart of its own for every other metric."""
    titles = {"mAP": "mAP in the training weather", "search/score": "Score at the highest rung reached"}
    line_charts = {"search/score": "Score by rung"} | TRAINING_CHARTS if record.search else TRAINING_CHARTS
    sections: dict[str, list[dict[str, Any]]] = {
        "Scores": [{"type": "BAR", "metricKey": key, "displayName": titles.get(key, key)} for key in score_keys],
        "Training": [
            {"type": "LINE", "metricKey": key, "displayName": title, "xAxisKey": "step", "scaleType": "linear"}
            for key, title in line_charts.items()
        ],
    }
    # The UI turns a generated bar chart into a line chart if its metric has a step above 0.
    chart_defaults = {"runsCountToCompare": MAX_CHART_ROWS, "deleted": False, "isGenerated": False}
    section_defaults = {"display": True, "isReordered": True, "deleted": False, "isGenerated": False, "columns": 2}
    section_defaults["cardHeight"] = max(360, 120 + 22 * min(group_count, MAX_CHART_ROWS))
    return {
        "compareRunCharts": [
            chart_defaults | chart | {"uuid": f"{name}-{index}", "metricSectionId": name}
            for name, charts in sections.items()
            for index, chart in enumerate(charts)
        ],
        "compareRunSections": [section_defaults | {"uuid": name, "name": name} for name in sections],
        "isAccordionReordered": True,
    }
