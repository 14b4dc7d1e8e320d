"""The playground in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from gateway.config.sources import load_settings
from tests.support.backends.script import NAN, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.model import chatml
from tests.support.programs import program
from tests.support.served import serve_many
from tests.support.waiting import DEADLINE

HTML = "<img src=x onerror=\"document.title='owned'\"><script>alert(1)</script><b>bold</b> &amp;"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture(scope="module")
def fleet():
    key = {"authorization": "Bearer secret-1"}
    models = {"first": Tgi(), "<i>second</i>": Tgi()}
    with serve_many(models, key, api_keys=["secret-1"], playground=True) as fleet:
        yield fleet


@pytest.fixture
def tab(browser):
    """A page that must raise nothing, break no policy and call no other origin."""
    page, problems, origins = browser.new_page(), [], set()
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert [one for one in problems if "responded with a status of" not in one] == []
    assert len(origins) == 1


@pytest.fixture
def backend(fleet):
    return fleet["first"].backend


@pytest.fixture
def page(tab, fleet, backend):
    tab.goto(f"{fleet.gateway.url}/playground")
    enter_key(tab)
    return tab


def enter_key(page):
    page.get_by_label("API key").fill("secret-1")
    page.get_by_label("API key").blur()
    expect(page.get_by_label("Model")).to_have_value("first")


def send(page, text, finish=True):
    turns = page.locator(".assistant").count()
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".assistant")).to_have_count(turns + 1)
    if finish:
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".assistant").last


def test_it_streams_and_explains_that_very_generation(page, backend):
    backend.play("1, 2", gate := Gate(), ", 3\n4")
    page.get_by_label("Stop").fill("\\n")
    page.get_by_label("Temperature").fill("0.5")
    turn = send(page, "Count", finish=False)
    expect(turn.locator(".text")).to_have_text("1, 2")
    gate.open()
    expect(page.locator(".cleaned")).to_have_text("1, 2, 3")
    raw, cleaned = (page.locator(name).bounding_box() for name in (".raw", ".cleaned"))
    assert raw["y"] == cleaned["y"] and raw["x"] + raw["width"] < cleaned["x"]
    assert page.locator(".raw .trimmed").text_content() == "\n4"
    assert page.locator(".prompt").text_content() == chatml(("user", "Count"))
    assert json.loads(page.locator(".payload").text_content()) == backend.call.body
    assert (backend.call.stops[0], backend.call.sampling["temperature"]) == ("\n", 0.5)
    expect(page.locator(".notes")).to_contain_text("Trimmed '\\n4' at a stop sequence.")
    expect(page.locator(".cache-key")).to_have_text(re.compile(r"gateway:\d+:[0-9a-f]{64}"))


def test_it_keeps_the_history_and_bypasses_the_cache(page, backend):
    backend.play_each(["One"], ["Two"], ["Three"])
    send(page, "a")
    send(page, "b")
    assert backend.calls[1].prompt == chatml(("user", "a"), ("assistant", "One"), ("user", "b"))
    page.get_by_role("button", name="Explain").first.click()
    expect(page.locator(".cleaned")).to_have_text("One")
    page.get_by_role("button", name="Clear").click()
    expect(send(page, "a").locator(".text")).to_have_text("Three")
    assert backend.calls[2].body == backend.calls[0].body


def test_html_shows_as_text(page, fleet):
    fleet["<i>second</i>"].backend.play(HTML[:9], HTML[9:], "<u>cut</u>")
    page.get_by_label("Model").select_option(label="<i>second</i>")
    page.get_by_label("Stop").fill("<u>")
    turn = send(page, HTML)
    for shown in (turn.locator(".text"), page.locator(".user"), page.locator(".cleaned")):
        assert shown.text_content() == HTML
    for name in (".raw", ".prompt"):
        assert HTML in page.locator(name).text_content()
    expect(page.locator(".notes")).to_contain_text("<u>cut</u>")
    assert page.locator("img, b, i, u").count() == 0
    assert (page.locator("script").count(), page.title()) == (1, "Gateway playground")


def test_the_policy_would_stop_markup_that_got_through(browser, fleet):
    with browser.new_page() as page:
        policy = page.goto(f"{fleet.gateway.url}/playground/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("html => { document.body.innerHTML = html }", HTML)


def test_the_stop_button_ends_the_backend_call(page, backend):
    backend.play("So far", Gate())
    turn = send(page, "Go on", finish=False)
    expect(turn.locator(".text")).to_have_text("So far")
    page.get_by_role("button", name="Stop").click()
    backend.call.wait_for_hang_up()
    expect(turn).to_contain_text("stopped by you")


def test_errors_show_with_their_explanation(page, backend):
    backend.play_each([Token("!", NAN)], ["prose"], ["12"])
    expect(send(page, "a").locator(".error")).to_contain_text("nan_output: The model produced NaN")
    expect(page.locator(".raw .nan")).to_have_text("!")
    page.get_by_label("Format").select_option("regex")
    page.get_by_label("Schema or pattern").fill("[0-9]+")
    expect(send(page, "b").locator(".error")).to_contain_text("format_violation")
    expect(page.locator(".notes")).to_contain_text("Rejected")
    expect(send(page, "c").locator(".text")).to_have_text("12")
    assert backend.calls[2].prompt == chatml(("user", "c"))


def test_nothing_is_generated_without_the_key(tab, fleet, backend):
    tab.goto(f"{fleet.gateway.url}/playground/")
    expect(tab.get_by_role("alert")).to_contain_text("invalid_api_key")
    expect(send(tab, "Hi").locator(".error")).to_contain_text("invalid_api_key")
    assert backend.calls == []
    enter_key(tab)
    expect(tab.get_by_role("alert")).to_be_hidden()
    expect(send(tab, "Hi").locator(".text")).to_have_text("Hello world")


def test_a_narrow_screen_does_not_scroll_sideways(page, backend):
    page.set_viewport_size({"width": 340, "height": 700})
    backend.play("w" * 300)
    send(page, "x" * 300)
    page.locator("summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_local_can_do_without_it():
    assert not load_settings({"local": "1"}, None, {"GATEWAY_PLAYGROUND": "0"}).serves_playground


def test_with_local_it_is_announced_and_a_real_model_answers(tab, real_model):
    with run_gateway("--local") as gateway:
        announced = re.compile(r"http://\S+/playground")
        tab.goto(gateway.wait_for(lambda: announced.search(gateway.stderr), "the page's URL")[0])
        tab.get_by_label("Max tokens").fill("16")
        expect(send(tab, "What is 4*2 ?").locator(".text")).to_contain_text("8")
        expect(tab.locator(".raw .stripped")).to_have_text("<|im_end|>")
