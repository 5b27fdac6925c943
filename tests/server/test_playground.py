"""The playground, in headless Chromium."""

import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import add_sampler

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
]
CHROMIUM_FLAGS += ["--disable-component-update", "--disable-sync"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)><b>é</b>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, server):
    """The loaded playground. It must raise no error and request only loopback URLs."""
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_value("llama.gguf")
    yield page
    page.close()
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


def submit_prompt(page, prompt):
    page.fill("#prompt", prompt)
    with page.expect_request("**/completions") as sent:
        page.press("#prompt", "Enter")
    return sent.value.post_data_json


def test_chat_escapes_html_and_keeps_its_history(page, force_text):
    force_text(MARKUP)
    submit_prompt(page, "<i>Hello</i>")
    expect(page.locator("#status")).to_contain_text("finish reason: stop")
    assert page.locator(".turn").all_text_contents() == ["<i>Hello</i>", MARKUP]
    assert page.locator("#output :is(img, b, i)").count() == 0
    contents = [message["content"] for message in submit_prompt(page, "More")["messages"]]
    assert contents == ["<i>Hello</i>", MARKUP, "More"]


def test_completion_shows_probabilities_and_top_logprobs(page, server):
    page.select_option("#mode", "completion")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("12")
    body = submit_prompt(page, "one two")
    assert (body["temperature"], body["max_tokens"]) == (0, 12)
    expect(page.locator("#status")).to_contain_text("12 generated")
    expected = server.http.post("/v1/completions", json=body | {"stream": False}).json()
    assert page.locator(".turn").text_content() == "one two" + expected["choices"][0]["text"]
    tokens = page.locator(".token")
    assert len(set(tokens.evaluate_all("all => all.map(t => getComputedStyle(t).background)"))) > 1
    tokens.filter(has_text=re.compile(r"^[!-~]$")).first.hover()
    expect(page.locator("#top-logprobs tr")).to_have_count(5)
    expect(page.locator("#top-logprobs tr").first).to_have_class("sampled")


def test_stop_button_cancels_the_stream(page, server, monkeypatch):
    steps, resume = [], threading.Event()

    def block_at_tenth_token(tokens, logits):
        steps.append(1)
        if len(steps) == 10:
            resume.wait(30)

    add_sampler(monkeypatch, server.get_model(), lambda: block_at_tenth_token)
    page.get_by_label("Temperature").fill("0")
    submit_prompt(page, "Hello")
    expect(page.locator(".token").first).to_be_attached()
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("Stopped.")
    server.wait_until_idle()
    resume.set()


def test_page_prompts_for_the_api_key(page, start_server):
    page.goto(start_server(api_key="sesame").url)
    expect(page.locator("#status")).to_contain_text("API key is missing")
    page.fill("#key", "sesame")
    page.press("#key", "Tab")
    expect(page.locator("#model")).to_have_value("llama.gguf")
