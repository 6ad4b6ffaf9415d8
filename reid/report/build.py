"""Assembles a sweep's report and writes it to the workspace."""

from collections.abc import Sequence
from typing import NamedTuple

from reid.report.attributes import partition_test_sets
from reid.report.breakdowns import AttributeBreakdown, build_brightness_table, build_size_table
from reid.report.cells import Spread
from reid.report.document import Block, Document, Section, Table
from reid.report.figures import build_figures
from reid.report.findings import build_findings
from reid.report.grouping import SweepResults, TestSet, get_variant_labels
from reid.report.markup import render_document
from reid.report.provenance import build_provenance_tables, count_duplicates
from reid.report.scores_csv import (
    ATTRIBUTE_FILE_PREFIX,
    format_attribute_csv,
    format_scores_csv,
    get_attribute_file_name,
)
from reid.report.strips import build_strips
from reid.report.tables import (
    build_metric_table,
    build_paper_table,
    build_robustness_tables,
    build_score_tables,
    build_true_accept_tables,
)
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace


class Report(NamedTuple):
    files: dict[str, bytes]  # By path, relative to the report directory.
    attribute_tables: dict[str, list[Table]]  # By test set title.


def build_report(sweep: SweepResults, spread: Spread = "interval", attributes: Sequence[str] = ()) -> Report:
    """Build every file of the report in memory.

    Args:
        sweep: The results, which may be incomplete.
        spread: What follows each mean in the tables.
        attributes: Dataset columns to split the scores by.
    """
    files = {}
    attribute_tables: dict[str, list[Table]] = {test_set.title: [] for test_set in sweep.test_sets}
    for attribute in dict.fromkeys(attributes):
        partitions = partition_test_sets(sweep, attribute)
        breakdowns = [
            AttributeBreakdown(test_set, attribute, partitions[test_set.title])
            for test_set in sweep.test_sets
            if test_set.title in partitions
        ]
        files[get_attribute_file_name(attribute)] = format_attribute_csv(breakdowns)
        for breakdown in breakdowns:
            attribute_tables[breakdown.test_set.title] += breakdown.build_tables(spread)

    if search := sweep.record.search:
        from reid.report.search import build_search_findings, build_search_sections

        labels = {method: sweep.record.get_label(method) for method in search.methods} | get_variant_labels(
            sweep.record
        )
        sections = [
            Section("Findings", [build_search_findings(search, labels)]),
            *build_search_sections(search, labels),
        ]
    else:
        findings = [block for test_set in sweep.test_sets for block in build_findings(test_set, spread)]
        sections = [Section("Findings", findings)]
    for test_set in sweep.test_sets:
        sections.append(
            Section(test_set.title, _build_blocks(sweep, test_set, spread, attribute_tables[test_set.title]))
        )
    sections.append(Section("What was run", list(build_provenance_tables(sweep))))

    document = Document(sweep.record.name, _describe_sweep(sweep), sections)
    return Report(render_document(document) | {"scores.csv": format_scores_csv(sweep.groups)} | files, attribute_tables)


def write_report(workspace: Workspace, sweep_name: str, files: dict[str, bytes]) -> StoragePath:
    """Replace the last report of `sweep_name` with `files`, and return the path of its HTML page."""
    directory = workspace.get_report_directory(sweep_name)
    for path, content in files.items():
        (directory / path).write_bytes(content)
    for prefix in ("figures/", "tables/", ATTRIBUTE_FILE_PREFIX):
        subdirectory, separator, _ = prefix.rpartition("/")
        for file in (directory / subdirectory if subdirectory else directory).list_directory():
            path = subdirectory + separator + file.name
            if path.startswith(prefix) and path not in files:
                file.delete()
    return directory / "report.html"


def _describe_sweep(sweep: SweepResults) -> list[str]:
    finished_count = sum(len(group.results) for group in sweep.groups)
    planned_count = sum(group.planned_seed_count for group in sweep.groups)
    trial_count = len({trial_id for group in sweep.groups for trial_id in group.trial_ids})
    progress = (
        f"All {planned_count:,}" if finished_count == planned_count else f"{finished_count:,} of {planned_count:,}"
    )
    paragraphs = []
    if not sweep.record.search:
        paragraphs.append(
            f"{progress} evaluations of {trial_count:,} trials are finished. Scores are in percent, at the last epoch."
        )
    for test_set in sweep.test_sets:
        if test_set.finished_groups and (count := count_duplicates(sweep, test_set.finished_groups[0])):
            paragraphs.append(
                f"{test_set.title}: {count:,} test images are byte-identical to training images of their dataset. "
                "They are scored, as its protocol prescribes."
            )
    return paragraphs


def _build_blocks(sweep: SweepResults, test_set: TestSet, spread: Spread, attribute_tables: list[Table]) -> list[Block]:
    blocks: list[Block] = [
        *build_score_tables(sweep, test_set, spread),
        *attribute_tables,
        *build_robustness_tables(test_set, spread),
        *build_figures(test_set),
        build_paper_table(test_set, spread),
        *(build_metric_table(sweep, test_set, metric, spread) for metric in ("rank1", "rank5")),
        *build_true_accept_tables(test_set, spread),
    ]
    if test_set.finished_groups:
        blocks += [build_brightness_table(test_set), build_size_table(test_set)]
    if not test_set.groups[0].evaluation.labels["rerank"]:
        blocks += build_strips(sweep.workspace, test_set)
    return blocks
