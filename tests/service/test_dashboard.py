"""The dashboard in headless Chromium. Set `TEST_CHROMIUM` to use an executable other than `chromium`."""

import os
import shutil

import pytest

from tests.support import servers
from tickwheel import GiveUp

pytestmark = [pytest.mark.browser, pytest.mark.parametrize("store", ["http"], indirect=True)]

MARKUP = '<img src=x onerror="document.title=1">/&#'
INTEGER_BEYOND_DOUBLE_PRECISION = 2**60 + 1
PHONE_WIDTH_PX = 360


def test_operator_can_sign_in_search_cancel_replay_and_pause(timers, store):
    from playwright.sync_api import expect, sync_playwright

    executable = shutil.which(os.environ.get("TEST_CHROMIUM", "chromium"))
    assert executable, "this test needs Chromium: run `make test-browser`, or `apt-get install chromium`"
    timers.schedule("t", key="broken", delay=0)
    timers.fail(timers.claim("t"), GiveUp(MARKUP))
    timers.schedule("t", {"html": MARKUP, "id": INTEGER_BEYOND_DOUBLE_PRECISION}, key=MARKUP, delay="1h")
    timers.schedule_many("t", [{"key": f"order-{index}", "delay": 60 + index} for index in range(40)])
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable, args=["--disable-quic"]).new_page()
        page_errors = []
        request_urls = []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("request", lambda request: request_urls.append(request.url))
        timer_rows = page.locator("#timers tbody tr")

        def sign_in(token):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").click()

        page.goto(store)
        sign_in("wrong")
        expect(page.get_by_text("not accepted")).to_be_visible()
        sign_in(f" {servers.TOKEN} ")
        expect(page.locator("#topics")).to_be_visible()
        expect(page.locator("#topics tbody td")).to_have_text(["t", "41", "0", "1", "0", "none"])
        expect(timer_rows.first).to_contain_text("order-0")

        page.get_by_label("Search by key").fill("<img")
        expect(timer_rows).to_have_count(1)
        timer_rows.click()
        expect(page.locator("#details-key")).to_have_text(MARKUP)
        expect(page.locator("#details")).to_contain_text(str(INTEGER_BEYOND_DOUBLE_PRECISION))
        page.get_by_role("button", name="Cancel timer").click()
        expect(timer_rows).to_have_count(0)
        assert timers.get("t", MARKUP) is None

        page.get_by_role("button", name="Dead letters").click()
        expect(timer_rows).to_contain_text(f"GiveUp: {MARKUP}")
        assert page.locator("main img, dialog img").count() == 0
        timer_rows.click()
        page.get_by_role("button", name="Replay", exact=True).click()
        expect(timer_rows).to_have_count(0)
        assert [delivery.key for delivery in timers.claim("t")] == ["broken"]
        expect(page.locator("#lateness .trace")).to_be_attached()

        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
        assert timers.stats()["t"].paused

        page.set_viewport_size({"width": PHONE_WIDTH_PX, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PX
        assert page.title() == "tickwheel"  # MARKUP's script did not run
        assert page_errors == []
        assert [url for url in request_urls if not url.startswith(store)] == []
        assert [url for url in request_urls if servers.TOKEN in url] == []
