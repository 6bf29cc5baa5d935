"""The dashboard in headless Chromium, while a client of the real SDK trains."""

import logging
import re
import shutil
import tarfile
from types import SimpleNamespace

import pytest
import tinker
from playwright.sync_api import Error, expect, sync_playwright

from tests.api.helpers import Http, new_trainer, text, train
from tinsmith.launch import connect

pytestmark = pytest.mark.slow
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
MARKUP = "<img src=x onerror=\"document.title='run'\"><i>"
"""It has no slash, so it can also name a checkpoint."""
PATIENCE = 120_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on the PATH."
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture
def page(browser):
    """Afterwards, no script may have failed, and no markup may have become an element."""
    with browser.new_context(locale="en-US") as context:
        context.set_default_timeout(PATIENCE)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors and page.title() == "Tinsmith" and not page.locator("main img, i").count()


@pytest.fixture
def user(guarded, request):
    """A new user, whose one run has markup wherever a client can put it."""
    key = guarded.keys.create(request.node.name[:100])
    service = tinker.ServiceClient(base_url=guarded.url, api_key=key, display_name=f"run {MARKUP}")
    trainer = new_trainer(service, guarded, user_metadata={f"key {MARKUP}": f"value {MARKUP}"})
    yield SimpleNamespace(key=key, service=service, trainer=trainer)
    service.close("success").result()


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def shown(page, chart, step):
    readout = page.locator(f"#{chart} .readout")
    expect(readout).to_contain_text(f" at step {step}")
    return pytest.approx(float(readout.inner_text().split()[0]), rel=1e-3)


def test_curves_follow_a_run_and_markup_stays_text(guarded, page, user):
    sign_in(page, guarded.url, user.key)
    expect(page.locator("#loss")).to_contain_text("no steps yet")
    expect(page.locator("#run h1")).to_have_text(f"run {MARKUP}active")
    expect(page.locator("#run-head li")).to_have_text(f"key {MARKUP} value {MARKUP}")
    losses = []
    for step in (1, 2):
        backward, stepped = train(user.trainer)
        losses.append(backward.metrics["loss:sum"])
        assert shown(page, "loss", step) == losses[-1]
        assert shown(page, "grad_norm", step) == stepped.metrics["grad_norm"]
        assert shown(page, "learning_rate", step) == 0.01
    assert page.locator("#loss .line").get_attribute("d").count("L") == 1
    page.locator("#loss svg").hover()
    assert shown(page, "loss", 1) == losses[0]
    page.get_by_label("per token").check()
    assert shown(page, "loss", 2) == losses[1] / 5
    expect(page.locator(".tile", has_text="Host memory")).to_contain_text(re.compile(r"[\d.]+ [MG]B"))
    expect(page.locator(".tile", has_text="Queue")).to_contain_text("0 requests")


def test_a_checkpoint_is_downloaded_and_deleted(guarded, page, user):
    path = user.trainer.save_state(MARKUP, user_metadata={"note": MARKUP}).result().path
    sign_in(page, f"{guarded.url}/#checkpoints", user.key)
    row = page.locator("#all-checkpoints tbody tr")
    expect(row.locator("b")).to_have_text(MARKUP)
    expect(row.locator("li")).to_have_text(f"note {MARKUP}")
    with page.expect_download() as download:
        row.get_by_role("button", name="Download").click()
    with tarfile.open(download.value.path()) as archive:
        assert "adapter_model.safetensors" in archive.getnames()
    with Http(guarded, user.key) as http:
        row.get_by_role("button", name="Delete").click()  # Playwright declines the question.
        assert http.post("weights_info", json={"tinker_path": path}).status_code == 200
        page.once("dialog", lambda question: question.accept())
        row.get_by_role("button", name="Delete").click()
        expect(page.locator("#all-checkpoints")).to_have_text("No checkpoints.")
        assert http.post("weights_info", json={"tinker_path": path}).status_code == 404


def test_the_playground_gives_each_checkpoints_own_reply(guarded, page, user):
    paths, replies = [], []
    for name in ("early", "late"):
        for _ in range(2):
            train(user.trainer)
        paths.append(user.trainer.save_weights_for_sampler(name).result().path)
        greedy = tinker.SamplingParams(max_tokens=12, temperature=0)
        sampler = user.service.create_sampling_client(paths[-1]).result()
        sampled = sampler.sample(text([3, 5, 6, 0, 4]), 1, greedy).result()
        replies.append(" ".join(f"t{token}" for token in sampled.sequences[0].tokens if token))
    assert replies[0] != replies[1]
    sign_in(page, f"{guarded.url}/#playground", user.key)
    page.get_by_label("Left model").select_option(paths[0])
    page.get_by_label("Right model").select_option(paths[1])
    page.get_by_label("Prompt").fill("t5 t6")
    page.get_by_label("Max tokens").fill("12")
    compare = page.get_by_role("button", name="Compare")
    compare.click()
    expect(page.locator(".side pre")).to_have_text(replies)

    page.get_by_label("Prompt").fill("t5 " * 3000)
    compare.click()
    expect(page.locator(".side p")).to_contain_text(["context", "context"])

    # The tiny model has no markup in its vocabulary.
    events = 'data: {"choices": [{"text": "<i>reply"}]}\n\ndata: [DONE]\n\n'
    page.route("**/v1/completions", lambda route: route.fulfill(body=events))
    page.get_by_label("Send as").select_option("text")
    compare.click()
    expect(page.locator(".side pre")).to_have_text(["<i>reply", "<i>reply"])


def test_a_key_is_needed_and_shows_only_its_users_runs(guarded, page, user):
    sign_in(page, guarded.url, "tml-wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown or has been revoked")
    expect(page.locator("main")).to_be_hidden()
    sign_in(page, guarded.url, user.key)
    expect(page.locator("#run-list a")).to_have_count(1)
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("API key").fill(guarded.keys.create("newcomer"))
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#no-runs")).to_be_visible()
    page.goto(f"{guarded.url}/#runs/{user.trainer.model_id}")
    expect(page.get_by_role("alert")).to_contain_text("There is no training run")
    assert "onerror" not in page.content()


def test_without_keys_the_logged_url_opens_a_page_that_loads_nothing_from_elsewhere(server, guarded, page, caplog):
    with caplog.at_level(logging.INFO, "tinker"):
        trainer = new_trainer(connect(server.url), server)
    [url] = [message.split()[-1] for message in caplog.messages if message.startswith("Tinsmith dashboard")]
    page.goto(url)
    expect(page.locator("#run-head")).to_contain_text(trainer.model_id)
    loads = "async url => { const image = new Image(); image.src = url; return image.decode().then(() => 1, () => 0) }"
    assert [page.evaluate(loads, f"{one.url}/static/icon.svg") for one in (server, guarded)] == [1, 0]
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<i>'")
