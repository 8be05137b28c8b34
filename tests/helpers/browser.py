"""Headless Chromium. Set EMBEDSTORE_SCREENSHOTS to a directory to save screenshots."""

import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.support.select import Select

from helpers.polling import wait_until

DESKTOP_VIEWPORT = (1280, 900)
PHONE_VIEWPORT = (375, 667)
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--window-size=1280,1100",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
)


class Browser(webdriver.Chrome):
    """A Chrome driver whose methods take CSS selectors."""

    def set_viewport(self, size):
        width, height = size
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def find_all(self, selector):
        return self.find_elements("css selector", selector)

    def wait_for_element(self, selector):
        return wait_until(lambda: self.find_all(selector))[0]

    def get_text(self, selector):
        with suppress(StaleElementReferenceException):
            return " ".join(element.text for element in self.find_all(selector))
        return ""

    def wait_for_text(self, selector, text):
        wait_until(lambda: text in self.get_text(selector))

    def select_option(self, selector, text):
        Select(self.wait_for_element(selector)).select_by_visible_text(text)

    def press_keys(self, *keys):
        webdriver.ActionChains(self).send_keys(*keys).perform()

    def is_in_viewport(self, selector):
        element = self.wait_for_element(selector)
        top = self.execute_script("return arguments[0].getBoundingClientRect().top", element)
        return -1 <= top < self.execute_script("return innerHeight") - 40

    def fits_viewport_width(self):
        """Return whether the page needs no horizontal scrolling."""
        return self.execute_script("return document.documentElement.scrollWidth <= innerWidth")

    def capture_screenshot(self, name):
        if directory := os.environ.get("EMBEDSTORE_SCREENSHOTS"):
            width = self.execute_script("return innerWidth")
            self.save_screenshot(Path(directory, f"{name}-{width}.png"))


@contextmanager
def launch_chromium(download_directory):
    """Yield a `Browser`, or skip the test if Chromium or its driver is not installed."""
    browser_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    preferences = {"download.default_directory": str(download_directory)}
    options.add_experimental_option("prefs", preferences)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with Browser(options, webdriver.ChromeService(driver_path)) as browser:
        yield browser
