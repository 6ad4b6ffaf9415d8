import re
import signal
import socket

import psutil
import pytest
from selenium.webdriver.common.by import By

from reid.sweep_results.table import write_results
from tests.helpers import run_cli, start_cli, wait_for_cli, wait_until
from tests.report.fabricated import fabricate_sweep
from tests.tracking.browser import open_browser
from tests.tracking.test_runs import synchronize


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def read_texts(browser, selector):
    """Return the text of the elements that match `selector`, from the top of the page down."""
    script = """
        return [...document.querySelectorAll(arguments[0])]
            .sort((a, b) => a.getBoundingClientRect().y - b.getBoundingClientRect().y)
            .map(element => element.textContent)
    """
    return browser.execute_script(script, selector)


def test_ui_rejects_unknown_sweep_and_empty_workspace(workspace_root):
    assert "Run `reid sweep` first" in run_cli("ui").user_error
    fabricate_sweep(workspace_root, {"adasp": 70}, {"clean": 0}, seeds=1)
    assert "it has: study" in run_cli("ui", "other").user_error


@pytest.mark.slow
def test_ui_links_open_on_comparison_in_fresh_browser(workspace_root):
    weathers = {"clean": 0, "rain": 30}
    record = fabricate_sweep(workspace_root, {"baseline": 60, "adasp": 80}, weathers, train_weathers=weathers)
    rows = write_results(workspace_root, record)
    synchronize(workspace_root, record)
    means = {
        f"method: {method}, weather: {weather}": sum(
            row["mAP"] / 3
            for row in rows
            if (row["method"], row["train_weather"], row["test_weather"]) == (method, weather, "clean")
        )
        for method in ("baseline", "adasp")
        for weather in weathers
    }
    ranking = sorted(means, key=means.get, reverse=True)

    process = start_cli("ui", "--port", find_free_port())
    try:
        table_url, chart_url, report_url = (process.stdout.readline().partition(": ")[2].strip() for _ in range(3))
        server_processes = psutil.Process(process.pid).children(recursive=True)
        with open_browser() as browser:
            browser.get(table_url)
            score_selector = '.ag-cell[col-id="metrics.`cars/test/clean/mAP`"]'
            scores = wait_until(lambda: read_texts(browser, score_selector))
            assert [float(re.match(r"[\d.]+", score)[0]) for score in scores] == pytest.approx(
                [means[name] for name in ranking]
            )
            names = browser.find_elements(By.CSS_SELECTOR, '.ag-cell span[title^="method: "]')
            assert [name.text for name in sorted(names, key=lambda name: name.rect["y"])] == [
                f"Group: {name}" for name in ranking
            ]
            assert all(name.get_property("scrollWidth") <= name.get_property("clientWidth") for name in names)
            assert browser.find_element(By.CSS_SELECTOR, score_selector).is_displayed()
        with open_browser() as browser:
            browser.get(chart_url)
            expected = {f"{mean:.2f}" for mean in means.values()}
            wait_until(lambda: expected <= set(read_texts(browser, ".bartext")), timeout=60)
            browser.get(report_url)
            wait_until(lambda: "results.csv" in browser.find_element(By.TAG_NAME, "body").text, timeout=60)
    finally:
        process.send_signal(signal.SIGTERM)
        wait_for_cli(process)
    assert not psutil.wait_procs(server_processes, timeout=30)[1]
