"""The Markdown model card that accompanies an export."""

from collections.abc import Sequence

from reid.evaluation.metrics import OPERATING_POINT_FIELDS, format_metric_prefix
from reid.models.distance import prepare_cosine_distance
from reid.trial.model_file import StoredModel
from reid.trial.store import EvaluationRecord
from reid.utils.config import format_value
from reid.weather.names import CLEAN


def format_model_card(stored: StoredModel, file_name: str, embedding_size: int, export_error: float) -> str:
    """Describe the interface, provenance, scores and thresholds of `stored`, which was exported as `file_name`."""
    record, method = stored.record, stored.method
    distance = "the method's own distance"
    if method.distance is prepare_cosine_distance:
        distance = "cosine distance: 1 minus their dot product, since each has unit length"
    lines = [
        f"# `{file_name}`\n",
        "A vehicle re-identification model, exported by reid.\n",
        "- Input `images`: uint8 RGB (batch, height, width, 3), of any size, each cropped to one vehicle. The graph "
        f"resizes them to {format_value(method.settings.image_size)} pixels and normalizes them.",
        f"- Output `embeddings`: float32 (batch, {embedding_size}). Compare them by {distance}.",
        f"- Under onnxruntime it agreed with PyTorch to {export_error:.1g} of an embedding's length.",
    ]
    if method.embeds_cameras:
        lines.append(
            "- The method embeds cameras. The export treats every camera as unknown, "
            "unlike the scores and thresholds below."
        )
    if record:
        departures = {key: departure["used"] for key, departure in record.departures.items()}
        lines += [
            f"- Method `{record.method}`, trained on `{record.setup['dataset']}` ({record.identities:,} vehicles, "
            f"{record.images:,} images) in `{record.setup['weather']}` weather. Trial `{record.id}`.",
            f"- Departures from the published recipe: `{format_value(departures)}`",
        ]
    results = stored.store.load_all_results() if stored.store else []
    results.sort(key=lambda result: format_metric_prefix(result.labels))
    lines += ["\n## Scores by weather\n", *_format_scores(results)]
    if results:
        lines += ["\n## Match thresholds\n", *_format_thresholds(results)]
    return "\n".join(lines) + "\n"


def _format_scores(results: Sequence[EvaluationRecord]) -> list[str]:
    if not results:
        return ["No scores are available. Export the trial from its workspace to list them."]
    lines = ["| Test | Images | mAP | Rank-1 | Rank-5 |", "|---|---|--:|--:|--:|"]
    for result in results:
        conditions, scores = " vs ".join(dict.fromkeys(result.conditions)), result.scores
        lines.append(
            f"| `{format_metric_prefix(result.labels)}` | `{conditions}` | {scores.mAP:.1f} | {scores.rank1:.1f} | "
            f"{scores.rank5:.1f} |"
        )
    return [*lines, "\nThese scores are from one seed. They may not hold for other cameras or for real weather."]


def _format_thresholds(results: Sequence[EvaluationRecord]) -> list[str]:
    # A re-ranked distance depends on the whole gallery, so its threshold does not apply to exported embeddings.
    results = [result for result in results if not result.labels["rerank"]]
    validation_results = [result for result in results if result.protocol["validation"]]
    results = validation_results or results
    clean_scores = {
        result.protocol["fingerprint"]: result.scores.model_dump()
        for result in results
        if result.labels["test_weather"] == result.labels["gallery_weather"] == CLEAN
    }
    rows = []
    for rate, fields in OPERATING_POINT_FIELDS.items():
        for result in results:
            scores = result.scores.model_dump()
            if (threshold := scores[fields.threshold]) is not None:
                clean_threshold = clean_scores.get(result.protocol["fingerprint"], {}).get(fields.threshold)
                shift = "" if clean_threshold is None else f"{threshold - clean_threshold:+.4f}"
                rows.append(
                    f"| {100 * rate:g}% | `{format_metric_prefix(result.labels)}` | {threshold:.4f} | {shift} | "
                    f"{scores[fields.true_accept_rate]:.1f}% |"
                )
    if not rows:
        return ["No thresholds are stored for this trial. `reid search --far` calibrates one on validation identities."]
    origin = "These thresholds were calibrated on validation identities."
    if not validation_results:
        origin = (
            "**These thresholds were measured on test identities,** because no validation results are stored, so their "
            "rates are optimistic. Train with `validation: 0.1` to calibrate on separate identities."
        )
    return [
        f"Accept a pair if its distance is below the threshold. {origin} The false-accept rate is per pair, so a "
        "gallery of N other vehicles gives about N times that many false matches for each query. Where the shift is "
        "negative, the clean threshold accepts too many false pairs in that weather.\n",
        "| False accepts | Images | Threshold | Shift from clean | True accepts |",
        "|--:|---|--:|--:|--:|",
        *rows,
    ]
