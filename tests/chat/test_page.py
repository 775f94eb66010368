"""The chat page in Chromium, against real servers."""

import contextlib
import json
import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import KEY, serve_command, with_key

from helpers import free_port

pytestmark = pytest.mark.slow
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


class Server:
    """It keeps its port from one start to the next."""

    def __init__(self, cli, store):
        self._cli, self._store, self._port = cli, store, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self, model="tiny", store=None, env=os.environ):
        command = serve_command(model, store or self._store, self._port, "--temperature=0", "--max-tokens=8")
        self.process = self._cli.spawn(*command, env=env)
        self.process.wait_for_output("Limits")

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def server(cli, roomy_store):
    server = Server(cli, roomy_store)
    server.start()
    return server


@pytest.fixture
def page(browser, server, request):
    with browser.new_context(**getattr(request, "param", {})) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.locator("h1")).to_have_text("tiny")
        yield page
        assert not errors


def send(page, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")


def ask(page, text):
    replies = page.locator(".assistant:not(.writing)")
    before = replies.count()
    send(page, text)
    expect(replies).to_have_count(before + 1)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose(page, label, value):
    if not page.get_by_label(label).is_visible():
        press(page, "Settings")
    page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")
    expect(page.get_by_label(label)).to_be_hidden()
    expect(page.locator("#message")).to_be_focused()


def begin_a_long_reply(page):
    choose(page, "Most tokens", "8000")
    send(page, "long")
    expect(page.locator(".writing")).not_to_be_empty()


def test_a_conversation_shows_script_as_text_and_loads_nothing_from_elsewhere(page, server):
    sent = []
    page.on("request", lambda request: sent.append(request))
    page.reload()
    for text in ("<script>document.title = 'ran'</script>", "again"):
        ask(page, text)
        assert page.locator(".user").last.inner_text() == text
    expect(page.locator(".mark").last).to_contain_text("Most tokens")
    *_, last = (request for request in sent if request.method == "POST")
    assert page.title() == "nanochat" and len(last.post_data_json["messages"]) == 3
    begin_a_long_reply(page)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".mark").last).to_have_text("You stopped this reply.")
    expect(page.locator("#message")).to_be_focused()
    page.click("#new")
    expect(page.locator("main *")).to_have_count(0)
    expect(page.locator("#message")).to_be_focused()
    assert all(request.url.startswith(server.url) for request in sent)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_the_server_goes_away_during_a_reply_and_comes_back_with_another_model(page, server, cli, home, how):
    cli.train(run_name="other", max_seq_len=64, num_iterations=1)
    begin_a_long_reply(page)
    server.stop(how)
    expect(page.locator(".mark")).to_contain_text("cut off, because the connection")
    expect(page.locator("#notice")).to_contain_text("Start nanochat serve again")
    send(page, "anyone there?")
    expect(page.locator("#notice")).to_contain_text("back in the box")
    expect(page.locator("#message")).to_have_value("anyone there?")
    assert "fetch" not in page.inner_text("body") and "Traceback" not in server.process.output

    server.start("other", home)
    expect(page.locator("h1")).to_have_text("other")
    expect(page.locator("#notice")).not_to_contain_text("not answering")
    expect(page.locator(".assistant")).not_to_be_empty()
    page.click("#new")
    ask(page, page.input_value("#message"))
    expect(page.locator(".user")).to_have_text("anyone there?")


def test_a_full_context_is_called_that_and_the_message_is_kept(page, server, cli, home):
    cli.train(run_name="short", max_seq_len=64, num_iterations=1)
    server.stop()
    server.start("short", home)
    send(page, "z" * 100)
    expect(page.locator("#notice")).to_contain_text("too long for the model, which reads 64 tokens")
    choose(page, "Most tokens", "100")
    ask(page, "tea")
    expect(page.locator(".mark")).to_contain_text("This conversation is full")
    send(page, "z" * 100)
    expect(page.locator("#problem")).to_contain_text("too long for the model")
    send(page, "more")
    expect(page.locator("#notice")).to_contain_text("This conversation is full")
    page.click("#new")
    expect(page.locator("#message")).to_have_value("more")


@pytest.mark.parametrize("leave", ["#stop", "#new", "reload"])
def test_a_question_without_a_reply_returns_beside_what_was_typed_since(page, leave):
    page.route("**/chat/completions", lambda route: None)  # it is never answered
    send(page, "first")
    expect(page.locator("#stop")).to_be_visible()
    page.keyboard.type("second")
    page.reload() if leave == "reload" else page.click(leave)
    expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator("#message")).to_have_value("first\nsecond")
    expect(page.locator("main *")).to_have_count(0)


def test_a_double_click_sends_once_and_cancels_nothing(page, server):
    with server.frozen():
        page.fill("#message", "twice")
        page.dblclick("#send")
        expect(page.locator("#message")).to_be_focused()
    expect(page.locator(".assistant:not(.writing)")).to_have_count(1)
    expect(page.locator(".user")).to_have_text("twice")


def test_a_reload_keeps_the_conversation_the_settings_the_key_and_the_draft(page, server):
    server.stop()
    server.start(env=with_key())
    page.reload()
    expect(page.locator("#notice")).to_contain_text("API key")
    choose(page, "API key", KEY)
    choose(page, "Seed", "7")
    ask(page, "tea")
    page.fill("#message", "half a thought")
    shown = page.inner_text("main")
    page.reload()
    assert page.inner_text("main") == shown
    assert [page.input_value(each) for each in ("#seed", "#key", "#message")] == ["7", KEY, "half a thought"]
    assert KEY not in page.evaluate("JSON.stringify(localStorage)")

    begin_a_long_reply(page)
    begun = page.inner_text(".writing")
    page.reload()
    assert page.locator(".assistant").last.inner_text().startswith(begun)
    expect(page.locator(".mark").last).to_contain_text("cut off, because the page was reloaded")

    other = page.context.new_page()
    other.goto(server.url)
    expect(other.locator(".user")).to_have_count(2)
    other.click("#new")
    page.reload()
    expect(page.locator(".user")).to_have_count(2)


def new_tab(page):
    (other := page.context.new_page()).goto(page.url)
    return other


def listed(page):
    press(page, "Chats")
    return page.locator("#chats button:first-child")


def test_new_chat_and_delete_can_be_undone_and_a_title_is_text(page):
    ask(page, "<b>tea</b>")
    shown = page.inner_text("main")
    page.dblclick("#new")
    expect(page.locator(".user")).to_have_count(0)
    press(page, "Undo")
    assert page.inner_text("main") == shown
    expect(listed(page)).to_have_text(["<b>tea</b>"])
    press(page, "Delete")
    assert "tea" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    press(page, "Undo")
    assert page.inner_text("main") == shown
    expect(listed(page)).to_have_text(["<b>tea</b>"])


def test_each_tab_has_its_own_conversation_and_each_is_kept_when_the_tabs_are_closed(page):
    untouched = new_tab(page)
    ask(page, "tea")
    twin = new_tab(page)
    ask(twin, "with milk")
    for tab, questions in ((untouched, []), (page, ["tea"])):
        tab.reload()
        assert tab.locator(".user").all_inner_texts() == questions
    ask(page, "with lemon")
    twin.click("#new")
    ask(twin, "kites")
    twin.close()

    later = new_tab(page)
    for place, questions in enumerate([["kites"], ["tea", "with lemon"], ["tea", "with milk"]]):
        expect(chats := listed(later)).to_have_count(3)
        chats.nth(place).click()
        expect(later.locator(".user")).to_have_text(questions)


def test_a_conversation_that_an_earlier_release_stored_opens_and_is_kept(page):
    stored = {"turns": [{"question": "old", "reply": "tea", "mark": ""}], "fields": {"seed": "7", "message": "draft"}}
    page.evaluate("text => localStorage.setItem('nanochat', text)", json.dumps(stored))
    tab = new_tab(page)
    assert (tab.inner_text(".assistant"), tab.input_value("#message")) == ("tea", "draft")
    tab.click("#new")
    expect(listed(new_tab(page))).to_have_text(["old"])


def test_a_click_on_stop_that_comes_too_late_sends_nothing(page, server):
    with server.frozen():
        send(page, "tea")
        page.keyboard.type("a draft")
        stop = page.get_by_role("button", name="Stop").bounding_box()
    expect(page.locator(".assistant:not(.writing)")).to_have_count(1)
    page.mouse.click(stop["x"] + stop["width"] / 2, stop["y"] + stop["height"] / 2)
    assert (page.input_value("#message"), page.locator(".user").count()) == ("a draft", 1)


def test_a_frozen_server_is_reported_and_its_reply_still_comes(page, server):
    with server.frozen():
        send(page, "tea")
        expect(page.locator("#notice")).to_contain_text("not responding", timeout=30_000)
    expect(page.locator(".assistant:not(.writing)")).to_have_count(1)
    expect(page.locator("#notice")).not_to_contain_text("not responding")


@pytest.mark.parametrize("page", [{"viewport": {"width": 360, "height": 300}}], indirect=True, ids=["short"])
def test_on_a_short_screen_a_setting_and_its_error_both_show(page):
    choose(page, "Seed", "1.5")
    send(page, "tea")
    expect(page.locator("#problem")).to_have_text("Seed must be a whole number.")
    uncovered = """element => {
        const { left, right, top, bottom } = element.getBoundingClientRect();
        return [[left + 2, top + 2], [right - 2, bottom - 2]].every(at => document.elementFromPoint(...at) === element)
    }"""
    assert page.locator("#problem").evaluate(uncovered) and page.locator("#seed").evaluate(uncovered)


def test_errors_use_the_pages_labels(page):
    for label, value, words in [
        ("Most tokens", "0", "Most tokens is 0; it must be at least 1."),
        ("Top-k", "1.5", "Top-k must be a whole number."),
        ("Top-p", "2", "Top-p is 2.0; it must be above 0 and at most 1."),
    ]:
        choose(page, label, value)
        send(page, "tea")
        expect(page.locator("#problem")).to_have_text(words)
        expect(page.get_by_label(label)).to_be_focused()
        expect(page.locator("#message")).to_have_value("tea")
        choose(page, label, "")


@pytest.mark.parametrize("page", [PHONE], indirect=True, ids=["phone"])
def test_on_a_phone_enter_breaks_the_line_and_everything_fits(page):
    send(page, "w" * 80)
    page.keyboard.type("two")
    page.tap("#send")
    expect(page.locator(".assistant:not(.writing)")).to_have_count(1)
    assert page.inner_text(".user") == "w" * 80 + "\ntwo"
    page.get_by_role("button", name="Settings").tap()
    for element in page.locator("body *:visible").all():
        box = element.bounding_box()
        assert 0 <= box["x"] <= box["x"] + box["width"] <= 320 and box["y"] + box["height"] <= 568
