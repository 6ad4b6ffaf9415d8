import pytest

from reid.report.grouping import SweepResults
from reid.sweep_results.sweep_record import open_sweep


@pytest.fixture
def load_results(workspace_root):
    """Return a function that reads the sweep `study` as it is stored now."""
    return lambda: SweepResults.load(workspace_root, open_sweep(workspace_root, "study"))
