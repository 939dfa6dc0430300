import shutil

import pytest
from playwright.sync_api import sync_playwright

from inflight_rl.report.page import write_report


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "The report's tests need `chromium` on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def opened(chromium, tmp_path):
    """Opens the runs' report. The test fails if the page asks for anything, complains, or throws."""
    page = chromium.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(120_000)
    out, troubles = tmp_path / "page.html", []

    def refuse(route):
        if route.request.url == out.as_uri():
            return route.continue_()
        troubles.append(route.request.url)
        return route.abort()

    page.route("**/*", refuse)
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))

    def open_report(*runs, **options):
        page.goto(write_report(runs, out, **options).as_uri())
        return page

    open_report.troubles = troubles
    yield open_report
    page.close()
    assert not troubles
