import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.steered_runner import PATIENCE_SECONDS

# Without these, Chromium calls its maker's services as it starts.
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.internal 127.0.0.1",
]
# The page's only timer is the pause between polls.
HURRY = "const wait = setTimeout; setTimeout = (call, ms) => wait(call, Math.min(ms, 50));"


@pytest.fixture(scope="module")
def browser():
    """No wider in scope, because `asyncio.run` fails on this thread while Playwright is open."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("The page's tests need `chromium` on PATH.")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, request):
    """A tab that polls quickly. No script in it may fail. A parameter holds its device's traits."""
    errors = []
    with browser.new_context(**getattr(request, "param", {})) as context:
        context.add_init_script(HURRY)
        tab = context.new_page()
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
    assert not errors
