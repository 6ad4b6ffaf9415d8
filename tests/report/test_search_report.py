import re

from reid.report.build import build_report
from reid.report.search import compute_importances
from tests.report.fabricated import fabricate_search


def test_search_report_shows_best_candidate_and_figures(workspace_root, load_results):
    fabricate_search(workspace_root)
    page = build_report(load_results()).files["report.html"].decode()
    assert re.search(
        r"the best of 8 candidates is lr=0\.001, .* with 70\.0 at rung 2 of 2 \(2 finished, 6 pruned\)", page
    )
    for title in ("Best score over time", "Each setting against the score", "Parameter importance"):
        assert f'<img alt="{title}"' in page
    assert page.count(">pruned</td>") == 6


def test_compute_importances_finds_decisive_setting(workspace_root):
    search = fabricate_search(workspace_root).search
    space = search.methods["adasp"].space
    importances = compute_importances(search.candidates, space)
    assert importances["lr"] > 0.5 > importances["margin"] + importances["positive"]
    assert compute_importances(search.candidates[:3], space) == {}
