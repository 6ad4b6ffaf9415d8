"""Headless Chromium with an empty profile, which can resolve no host name."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

ARGUMENTS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def open_browser(width=1600, height=1000):
    browser_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser_path, "chromium is not on PATH"
    assert driver_path, "chromedriver is not on PATH"  # Selenium would download one.
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for argument in (*ARGUMENTS, f"--window-size={width},{height}"):
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
        yield browser
