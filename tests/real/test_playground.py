"""The playground in headless Chromium."""

import json
import re
import socket
import threading
import time

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from gateway import create_app
from gateway.config.sources import load_settings
from tests.support.agents import THINKER
from tests.support.backends.script import NAN, Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.model import chatml, tiny_model
from tests.support.programs import program
from tests.support.redis import free_port
from tests.support.served import OFFLINE, serve_many
from tests.support.waiting import DEADLINE

HTML = "<img src=x onerror=\"document.title='owned'\"><script>alert(1)</script><b>bold</b> &amp;"
PHONE = {"width": 360, "height": 640}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), env={})


@pytest.fixture(scope="module")
def fleet():
    key = {"authorization": "Bearer secret-1"}
    models = {"first": Tgi(), "<i>second</i>": Tgi(), "thinker": Tgi(model=tiny_model(THINKER))}
    models["shaky"] = (Tgi(), {"fallback": "first", "retries": 0, "failover": False})
    with serve_many(models, key, api_keys=["secret-1"], playground=True) as fleet:
        yield fleet


@pytest.fixture
def tab(browser):
    """A page that must raise nothing, break no policy and call no other origin."""
    page, problems, origins = browser.new_page(has_touch=True), [], set()
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert [one for one in problems if not one.startswith("Failed to load resource")] == []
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
    page.get_by_label("System prompt").fill(f"</textarea>{HTML}")
    scripts = page.locator("script").count()
    turn = send(page, HTML)
    for shown in (turn.locator(".text"), page.locator(".user"), page.locator(".cleaned")):
        assert shown.text_content() == HTML
    for name in (".raw", ".prompt"):
        assert HTML in page.locator(name).text_content()
    expect(page.locator(".notes")).to_contain_text("<u>cut</u>")
    page.reload()
    expect(page.locator(".user")).to_have_text(HTML)
    assert page.locator("img, b, i, u").count() == 0
    assert (page.locator("script").count(), page.title()) == (scripts, "Gateway playground")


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
    expect(send(page, "a").locator(".error")).to_have_text(
        re.compile("The model produced NaN.*nan_output")
    )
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
    page.get_by_label("Format").select_option("regex")
    page.get_by_label("Schema or pattern").fill("w" * 300)
    backend.play("w" * 300)
    send(page, "x" * 300)
    page.locator("summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_system_prompt_leads_every_request_as_it_is_then(page, backend):
    backend.play("Ja")
    page.get_by_label("System prompt").fill("Be brief.\nSpeak German.")
    send(page, "a")
    page.get_by_label("System prompt").fill(" \n")
    send(page, "b")
    assert [call.prompt for call in backend.calls] == [
        chatml(("system", "Be brief.\nSpeak German."), ("user", "a")),
        chatml(("user", "a"), ("assistant", "Ja"), ("user", "b")),
    ]


@pytest.mark.parametrize("size", [None, PHONE], ids=["desk", "phone"])
def test_reasoning_a_fallback_and_a_nan(page, fleet, backend, size):
    page.set_viewport_size(size or page.viewport_size)
    fleet["thinker"].backend.play("<think>", "Hmm", "</think>", "Four")
    fleet["shaky"].backend.play(Fault.ERROR)
    backend.play_each(["Spare"], ["So", Token("!", NAN)])
    for model, shown, note in [
        ("thinker", "HmmFourfinished", "as reasoning"),
        ("shaky", "Sparefinished · answered by first", "Fell back to the model first"),
        ("first", "produced NaN", "Refused '!', whose logprob is NaN."),
    ]:
        page.get_by_label("Model").select_option(model)
        turn = send(page, f"To {model}")
        expect(turn).to_contain_text(shown)
        for visible in (turn.locator(".status"), page.get_by_label("Message")):
            expect(visible).to_be_in_viewport(ratio=0.9)
        turn.get_by_role("button", name="Explain").tap()
        expect(page.locator(".raw")).to_be_in_viewport(ratio=1)
        expect(page.locator(".notes")).to_contain_text(note)
        if size:
            page.get_by_role("button", name="Back to the chat").tap()
            expect(turn).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".thought").first).to_have_text("Hmm")
    assert "Hmm" not in backend.calls[-1].prompt


def test_every_turn_that_the_model_will_not_see_again_is_marked(page, fleet):
    thinker = fleet["thinker"].backend
    page.get_by_label("Model").select_option("thinker")
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("Stop").fill("X")
    thinker.play_each(["<think>", "a", "b", "c"], ["X"], [Gate()], [Token("!", NAN)], ["Kept"])
    expect(send(page, "thought")).to_contain_text("at the token limit · no answer text")
    send(page, "stop")
    send(page, "stopped", finish=False)
    fleet.gateway.wait_for(lambda: len(thinker.calls) == 3, "the third call")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    send(page, "error")
    send(page, "kept")
    expect(page.locator(".user.left-out")).to_have_text(["thought", "stop", "stopped", "error"])
    expect(page.get_by_text("left out of the history")).to_have_count(4)
    assert thinker.calls[-1].prompt.count("<|im_start|>user") == 1


@pytest.mark.parametrize("finger", [False, True], ids=["mouse", "finger"])
def test_a_double_click_on_send_only_sends(page, backend, finger):
    backend.play("So", gate := Gate(), " far")
    page.get_by_label("Message").fill("Go")
    button = page.get_by_role("button", name="Send")
    if finger:
        box = button.bounding_box()
        screen, now = page.context.new_cdp_session(page), time.time()
        down = {"type": "touchStart", "touchPoints": [{"x": box["x"] + 9, "y": box["y"] + 9}]}
        for step, touch in enumerate([down, {"type": "touchEnd", "touchPoints": []}] * 2):
            screen.send("Input.dispatchTouchEvent", touch | {"timestamp": now + step * 0.06})
    else:
        button.dblclick()
    expect(page.locator(".text")).to_have_text("So")
    gate.open()
    expect(page.locator(".assistant")).to_contain_text("So farfinished")


def test_the_focus_stays_in_the_message_box(page, backend):
    backend.play_each(["So", Gate()], ["So", Gate()], ["So", gate := Gate()])
    message, stop = page.get_by_label("Message"), page.get_by_role("button", name="Stop")
    for press in (lambda button: button.click(), lambda button: button.press("Enter")):
        message.fill("Go")
        press(page.get_by_role("button", name="Send"))
        expect(message).to_be_focused()
        expect(page.locator(".assistant").last).to_have_text("So…")
        press(stop)
        expect(stop).to_be_hidden()
        expect(message).to_be_focused()
    send(page, "Go", finish=False)
    stop.focus()
    gate.open()
    expect(message).to_be_focused()


@pytest.mark.parametrize(
    "pasted",
    [
        json.dumps({"name": "place", "strict": True, "schema": CITY}, indent=2),
        json.dumps({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}),
        json.dumps({"type": "function", "function": {"name": "f", "parameters": CITY}}),
        f"```json\n{json.dumps(CITY)}\n```\n",
    ],
    ids=["wrapper", "request", "tool", "fenced"],
)
def test_a_schema_is_enforced_however_it_was_pasted(page, backend, pasted):
    backend.play_each(['{"town": "Bern"}'], ['{"city": "Bern"}'])
    page.get_by_label("Format").select_option("json")
    page.get_by_label("Schema or pattern").fill(pasted)
    expect(send(page, "a").locator(".error")).to_contain_text("does not fit Format")
    expect(send(page, "b").locator(".text")).to_have_text('{"city": "Bern"}')
    assert "city" in str(backend.calls[0].grammar)


def test_a_schema_is_sent_as_typed(page):
    schema = {"properties": {"schema": {"const": 2**53 + 1}}, "schema": {"type": "string"}}
    page.get_by_label("Format").select_option("json")
    page.get_by_label("Schema or pattern").fill(json.dumps(schema))
    with page.expect_request("**/explain") as sent:
        send(page, "a")
    assert sent.value.post_data_json["response_format"]["json_schema"]["schema"] == schema


def test_a_wrong_field_is_named_and_the_message_is_kept(page, backend):
    page.get_by_label("Format").select_option("json")
    page.get_by_label("Message").fill("Mine")
    for label, typed, advice in [
        ("Schema or pattern", "", "Fill in Schema or pattern"),
        ("Schema or pattern", "{'type': 1}", "not valid JSON"),
        ("Schema or pattern", '{"city": "Bern", "type": "capital"}', "would allow any answer"),
        ("Max tokens", "1.5", "Max tokens must be a whole number"),
        ("Temperature", "-1", "Temperature must be a number"),
    ]:
        page.get_by_label(label).fill(typed)
        page.get_by_label("Message").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(advice)
        expect(page.get_by_label(label)).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("Message")).to_have_value("Mine")
    assert backend.calls == []


def test_errors_name_the_pages_own_fields(page, backend):
    backend.play()
    for label, typed, advice in [
        ("Temperature", "0", "without any text. Reword the message"),
        ("Max tokens", "99999", "prompt is too long.*lower Max tokens, or press Clear"),
        ("Stop", "x" * 5000, "^Stop: each sequence"),
        ("Temperature", "99", "^Temperature: "),
        ("API key", "wrong", "does not know this key"),
        ("API key", "", "Enter yours in the API key field"),
        ("API key", "clé", "only ASCII"),
    ]:
        page.get_by_label(label).fill(typed)
        error = send(page, "word " * (2000 if label == "Max tokens" else 1)).locator(".error")
        expect(error).to_have_text(re.compile(advice))
        assert not re.search("Bearer|on_empty|max_tokens|/v1", error.text_content())


def test_text_runs_in_its_own_direction(page, backend):
    backend.play("שלום!")
    page.get_by_label("System prompt").fill("היה קצר.")
    send(page, "مرحبا!")
    send(page, "Hello!")
    direction = "all => all.map(one => getComputedStyle(one).direction)"
    assert page.locator(".user").evaluate_all(direction) == ["rtl", "ltr"]
    assert page.locator("#system, .text, .raw, .cleaned").evaluate_all(direction) == ["rtl"] * 5


def test_a_new_explanation_opens_at_its_top(page, backend):
    send(page, "line\n" * 40)
    for reopen in (lambda: send(page, "b"), page.get_by_role("button", name="Explain").first.click):
        page.locator(".cache-key").scroll_into_view_if_needed()
        expect(page.locator(".raw")).not_to_be_in_viewport()
        reopen()
        expect(page.locator(".raw")).to_be_in_viewport()


@pytest.mark.parametrize("label", ["Message", "System prompt", "Schema or pattern"])
def test_a_box_grows_with_its_text_up_to_a_point(page, label):
    page.get_by_label("Format").select_option("json")
    box, heights = page.get_by_label(label), []
    for lines in (0, 5, 20, 0):
        box.fill("line\n" * lines)
        heights.append(box.bounding_box()["height"])
        assert box.evaluate("box => box.scrollHeight > box.clientHeight") == (lines == 20)
    assert heights[3] == heights[0] < heights[1] < heights[2] < page.viewport_size["height"] / 3


def test_a_reload_keeps_everything_but_the_key(page, fleet):
    second = fleet["<i>second</i>"].backend
    second.play_each(["One"], ["Tw", Gate()], ["Three"])
    page.get_by_label("Model").select_option("<i>second</i>")
    page.get_by_label("System prompt").fill("Count.")
    send(page, "a")
    expect(send(page, "b", finish=False).locator(".text")).to_have_text("Tw")
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(page.locator(".assistant")).to_contain_text(["One", "Twinterrupted by a reload"])
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.get_by_label("API key")).to_have_value("")
    kept = page.evaluate("JSON.stringify(sessionStorage)")
    assert "Count." in kept and "secret-1" not in kept
    assert page.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}
    page.get_by_role("button", name="Explain").click()
    expect(page.locator(".cleaned")).to_have_text("One")
    page.get_by_label("API key").fill("secret-1")
    send(page, "c")
    earlier = [("user", "a"), ("assistant", "One"), ("user", "b"), ("assistant", "Tw")]
    assert second.calls[2].prompt == chatml(("system", "Count."), *earlier, ("user", "c"))
    page.get_by_role("button", name="Clear").click()
    page.reload()
    expect(page.get_by_label("System prompt")).to_have_value("Count.")
    expect(page.locator(".turn")).to_have_count(0)


def test_when_storage_is_nearly_full_the_chat_outlasts_its_explanations(page, backend):
    page.evaluate("""() => {
        let filling = "";
        for (let size = 2 ** 23; size; size >>= 1) {
            try { filling = sessionStorage.filling = filling + "x".repeat(size) } catch {}
        }
        sessionStorage.filling = filling.slice(400);
    }""")
    send(page, "a")
    page.reload()
    expect(page.locator(".text")).to_have_text("Hello world")
    expect(page.get_by_role("button", name="Explain")).to_have_count(0)


def test_it_follows_a_gateway_that_restarts_with_another_model(tab):
    port = free_port()

    def started(name):
        settings = {"models": [{"name": name, "backends": [tgi.url]}], "playground": True}
        return run_gateway("--port", port, settings=settings, env=OFFLINE)

    with Tgi() as tgi:
        with started("old") as gateway:
            tab.goto(f"{gateway.url}/playground")
            expect(tab.get_by_label("Model")).to_have_value("old")
        expect(send(tab, "Hi").locator(".error")).to_contain_text("cannot be reached")
        expect(tab.get_by_role("alert")).to_contain_text("cannot be reached")
        with started("new"):
            expect(tab.get_by_label("Model")).to_have_value("new")
            expect(tab.get_by_role("alert")).to_be_hidden()
        with started("newer"):  # and the page never saw it go
            expect(send(tab, "Hi")).to_contain_text("Hello worldfinished · answered by newer")
            expect(tab.get_by_label("Model")).to_have_value("newer")


def test_it_works_mounted_below_a_prefix(tab):
    with Tgi() as tgi, socket.create_server(("127.0.0.1", 0)) as listener:
        mounted = Mount("/team/llm", create_app({"backend": tgi.url, "playground": True}))
        server = uvicorn.Server(uvicorn.Config(Starlette(routes=[mounted]), log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            for ending in ("", "/"):
                tab.goto(
                    f"http://127.0.0.1:{listener.getsockname()[1]}/team/llm/playground{ending}"
                )
                expect(tab.get_by_label("Model")).not_to_have_value("")
                expect(send(tab, "Hi").locator(".text")).to_have_text("Hello world")
        finally:
            server.should_exit = True
            thread.join()


def test_local_can_do_without_it():
    assert not load_settings({"local": "1"}, None, {"GATEWAY_PLAYGROUND": "0"}).serves_playground


def test_with_local_it_is_announced_and_a_real_model_answers(tab, real_model):
    with run_gateway("--local") as gateway:
        announced = re.compile(r"http://\S+/playground")
        tab.goto(gateway.wait_for(lambda: announced.search(gateway.stderr), "the page's URL")[0])
        tab.get_by_label("Max tokens").fill("16")
        expect(send(tab, "What is 4*2 ?").locator(".text")).to_contain_text("8")
        expect(tab.locator(".raw .stripped")).to_have_text("<|im_end|>")
