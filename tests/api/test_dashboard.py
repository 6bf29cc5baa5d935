"""The dashboard in headless Chromium: while a client of the real SDK trains, and over a sweep of 1,000 runs."""

import json
import logging
import re
import signal
import tarfile
from types import SimpleNamespace

import numpy as np
import pyrage
import pytest
import tinker
from playwright.sync_api import Error, expect

from tests.api.browser import chromium
from tests.api.helpers import BIG_STEP, PROMPT, TEACHER, Http, datum, new_trainer, text, train
from tests.support import sweeps
from tests.support.reference import Reference
from tinsmith.launch import connect

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=\"document.title='run'\"><i>"
"""It has no slash, so it can also name a checkpoint."""
PATIENCE = 120_000


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """Afterwards, no script may have failed, and no markup may have become an element."""
    with browser.new_context(locale="en-US", viewport={"width": 1400, "height": 1200}) as context:
        context.set_default_timeout(PATIENCE)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors and page.title() == "Tinsmith" and not page.locator("main img, dialog img, i").count()


@pytest.fixture
def user(guarded, request):
    """A new user, whose one run has markup wherever a client can put it."""
    key = guarded.keys.create(request.node.name[:100])
    service = tinker.ServiceClient(base_url=guarded.url, api_key=key, display_name=f"run {MARKUP}")
    trainer = new_trainer(service, guarded, user_metadata={f"key {MARKUP}": f"value {MARKUP}"})
    with Http(guarded, key) as http:
        yield SimpleNamespace(key=key, service=service, trainer=trainer, http=http)
    service.close("success").result()


@pytest.fixture(scope="module")
def sweep(guarded):
    """A user with 1,000 runs, the newest of which has 100,000 steps."""
    ids = sweeps.fill(guarded.state_dir, "sweeper", guarded.base_model, decoration=MARKUP)
    return SimpleNamespace(key=guarded.keys.create("sweeper"), ids=ids)


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def chart(page, name):
    return page.locator(f"[data-figure={json.dumps(name)}]")


def shown(page, name, step):
    readout = chart(page, name).locator(".readout")
    chart(page, name).scroll_into_view_if_needed()
    expect(readout).to_have_text(re.compile(f" at step {step:,}$"))
    return pytest.approx(float(readout.inner_text().split()[0]), rel=1e-3)


def point_at(page, name, fraction):
    area = chart(page, name).locator(".u-over")
    area.hover(position={"x": fraction * area.bounding_box()["width"], "y": 50})


def names(page):
    return page.locator("#run-table td.name > a")


def sweep_names(*numbers):
    return [f"sweep-{number:04}{MARKUP}" for number in numbers]


def test_curves_follow_a_run_and_markup_stays_text(guarded, page, user):
    sign_in(page, f"{guarded.url}/#runs/{user.trainer.model_id}", user.key)
    expect(page.locator("#charts")).to_contain_text("No steps yet")
    expect(page.locator("#run-head h1")).to_have_text(f"run {MARKUP}")
    expect(page.locator("#run-head .badge")).to_have_text("connected")
    expect(page.locator("#run-head li")).to_have_text(f"key {MARKUP} value {MARKUP}")
    losses = []
    for step in (1, 2):
        backward, stepped = train(user.trainer)
        losses.append(backward.metrics["loss:sum"])
        assert shown(page, "loss", step) == losses[-1] / 5
        assert shown(page, "grad_norm", step) == stepped.metrics["grad_norm"]
        assert shown(page, "learning_rate", step) == 0.01
    assert shown(page, "loss_sum", 2) == losses[1]
    assert shown(page, "loss", 2) == losses[1] / 5
    point_at(page, "loss", 0.1)
    assert shown(page, "loss", 1) == losses[0] / 5
    expect(page.locator(".tile", has_text="Host memory")).to_contain_text(re.compile(r"[\d.]+ [MG]B"))
    expect(page.locator(".tile", has_text="Queue")).to_contain_text("0 requests")

    log = f"training_runs/{user.trainer.model_id}/log"
    rollout = {"prompt": [{"role": MARKUP, "content": MARKUP}], "reply": f"<think>{MARKUP}</think>{MARKUP}", MARKUP: 1}
    user.http.call(log, metrics={MARKUP: 0.25}, rollouts=[rollout])
    assert shown(page, f"logged/{MARKUP}", 2) == 0.25
    expect(chart(page, f"logged/{MARKUP}").locator("b")).to_have_text(MARKUP)
    expect(page.locator("#rollouts pre")).to_have_text([f"{MARKUP}: {MARKUP}", MARKUP, MARKUP])
    user.http.call(log, step=3, rollouts=[{"reply": "later"}])
    expect(page.locator("#rollouts option")).to_have_count(2)
    expect(page.locator("#rollouts li")).to_have_text(f"{MARKUP} 1")
    page.get_by_label("At step").select_option("3")
    expect(page.locator("#rollouts pre")).to_have_text(["later"])


def test_every_figure_of_an_rl_step_is_charted_and_a_phone_shows_the_whole_row(guarded, page, user):
    sampler = user.trainer.save_weights_and_get_sampling_client().result()
    [reply] = sampler.sample(text(), 1, tinker.SamplingParams(max_tokens=4, seed=1)).result().sequences
    logprobs = np.array([0] * (len(PROMPT) - 1) + reply.logprobs, np.float32)
    user.trainer.forward_backward([datum([*PROMPT, *reply.tokens], logprobs=logprobs, advantages=logprobs)], "ppo")
    user.trainer.optim_step(BIG_STEP).result()
    figures = user.http.get(f"training_runs/{user.trainer.model_id}/overview").json()["latest"]
    assert figures.keys() >= {"logprob_gap", "clip_fraction", "cut_off_fraction", "time/publishing"}
    page.set_viewport_size({"width": 390, "height": 844})
    sign_in(page, guarded.url, user.key)
    expect(page.get_by_role("button", name="Edit")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.set_viewport_size({"width": 1400, "height": 1200})
    for name, value in figures.items():
        assert shown(page, name, 1) == value, name


def test_a_curve_whose_request_failed_is_asked_for_again(guarded, page, user):
    backward, _ = train(user.trainer)
    page.route(re.compile("name=loss&"), lambda route: route.abort(), times=1)
    sign_in(page, guarded.url, user.key)
    assert shown(page, "loss", 1) == backward.metrics["loss:sum"] / 5


def test_a_run_is_found_among_a_thousand_and_the_view_survives_a_reload(guarded, page, sweep):
    sign_in(page, guarded.url, sweep.key)
    expect(page.locator("#run-footer")).to_contain_text("25 of 1,000 runs")
    page.get_by_role("button", name="Next").click()
    expect(names(page).first).to_have_text(sweep_names(974)[0])
    page.get_by_label("Search runs").fill("GROUP2 sweep-01")
    page.get_by_label("Base model", exact=True).select_option(sweeps.OTHER_MODEL)
    page.get_by_role("button", name="Loss per token").click()
    expect(names(page)).to_have_text(sweep_names(110, 130, 150, 170, 190))
    page.get_by_role("button", name="Columns").click()
    page.locator("#column-choices").get_by_label("lr").click()
    page.get_by_role("button", name="Done").click()
    page.get_by_role("button", name="lr", exact=True).click()
    expect(names(page)).to_have_text(sweep_names(190, 170, 150, 130, 110))
    page.get_by_role("button", name="Clear").click()
    for name in sweep_names(110, 190):
        page.get_by_label(f"Chart {name}").click()
    page.get_by_label("Log scale").check()
    page.get_by_label("Along").select_option("tokens")
    page.get_by_label("To", exact=True).fill(str(19 * sweeps.TOKENS_PER_STEP))
    for _ in range(2):
        expect(chart(page, "loss").locator(".readout")).to_have_text(["1.262 at step 19", "1.338 at step 19"])
        expect(names(page)).to_have_text(sweep_names(190, 170, 150, 130, 110))
        expect(page.locator("#legend a")).to_have_text(sweep_names(110, 190))
        expect(page.get_by_label("Log scale")).to_be_checked()
        page.reload()


def test_a_long_run_keeps_its_spike_and_is_zoomed_and_smoothed(guarded, page, sweep):
    losses = sweeps.long_losses()
    sign_in(page, f"{guarded.url}/#runs/{sweep.ids[-1]}", sweep.key)
    assert shown(page, "loss", sweeps.LONG_STEPS) == losses[-1]
    with page.expect_response(re.compile(r"name=loss&")) as response:
        page.get_by_label("Smoothing").select_option("100")
    points = response.value.json()
    assert len(points["x"]) < 1000 and points["value"][points["step"].index(sweeps.SPIKE_STEP)] == sweeps.SPIKE
    expect(chart(page, "loss").locator(".readout")).to_contain_text(f"{losses[-100:].mean():.4g} at")

    point_at(page, "loss", 0.5)
    page.mouse.down()
    point_at(page, "loss", 0.6)
    page.mouse.up()
    expect(page.get_by_label("From", exact=True)).to_have_value(re.compile(r"^(49|50)\d\d\d$"))
    expect(page.get_by_label("To", exact=True)).to_have_value(re.compile(r"^(59|60)\d\d\d$"))
    page.mouse.move(0, 0)
    page.get_by_label("Smoothing").select_option("")
    page.get_by_label("Along").select_option("time")
    page.get_by_label("From", exact=True).fill(str(sweeps.SECONDS_PER_STEP * (sweeps.SPIKE_STEP - 50)))
    page.get_by_label("To", exact=True).fill(str(sweeps.SECONDS_PER_STEP * sweeps.SPIKE_STEP))
    assert shown(page, "loss", sweeps.SPIKE_STEP) == sweeps.SPIKE
    page.get_by_role("button", name="Reset zoom").click()
    assert shown(page, "loss", sweeps.LONG_STEPS) == losses[-1]


def test_a_run_is_renamed_tagged_hidden_and_resumed_and_a_new_one_moves_nothing(guarded, page, user):
    train(user.trainer)
    path = user.trainer.save_state(MARKUP).result().path
    sign_in(page, guarded.url, user.key)
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Name", exact=True).fill(f"best {MARKUP}")
    page.get_by_label("Tags").fill(f"{MARKUP}\nsecond")
    page.get_by_role("button", name="Save").click()
    expect(names(page)).to_have_text(f"best {MARKUP}")
    expect(page.locator("#run-table .tag")).to_have_text([MARKUP, "second"])

    address = page.url
    child = user.service.create_training_client_from_state_with_optimizer(path).result()
    train(child)
    newer = page.get_by_role("button", name="Show 1 new run")
    expect(newer).to_be_visible()
    assert (names(page).count(), page.locator("#legend a").count(), page.url) == (1, 1, address)
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Hide from the table").check()
    newer.evaluate("button => button.click()")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#hidden-count")).to_have_text("(1)")
    names(page).click()
    expect(page.locator("#run-head")).to_contain_text(f"Resumed from the checkpoint {MARKUP} of best {MARKUP}.")
    expect(page.locator("#run-head h1")).to_have_text(f"best {MARKUP}")
    shown(page, "loss", 2)
    page.locator("#run-head").get_by_role("link", name="best").click()
    expect(page.locator("#run-head")).to_contain_text(user.trainer.model_id)
    page.get_by_role("link", name="Runs").click()
    page.get_by_label("Show hidden").check()
    expect(names(page)).to_have_count(2)
    page.get_by_role("button", name="Chart the first 2").click()
    expect(page.locator("#legend li > :not(button)")).to_have_text([f"best {MARKUP}", "resumed", f"best {MARKUP}"])


def test_a_custom_loss_is_explained_and_an_errored_run_gives_its_reason(guarded, page, user):
    user.trainer.forward_backward_custom([datum()], lambda _, logprobs: (logprobs[0].square().sum(), {})).result()
    user.trainer.optim_step(tinker.AdamParams()).result()
    with pytest.raises(tinker.TinkerError):
        user.trainer.forward_backward([datum()], "ppo").result()
    user.service.close("errored").result()
    sign_in(page, guarded.url, user.key)
    expect(page.locator("#chart-notes")).to_contain_text(f"The loss of “run {MARKUP}” is computed by its script")
    assert chart(page, "grad_norm").count() and not chart(page, "loss").count()
    expect(page.locator("#run-table .reason")).to_contain_text(re.compile("last failed request: At step 1: .*logprobs"))

    for ending, word, why in [("errored", "errored", MARKUP), ("expired", "disconnected", "finished or crashed")]:
        session, run_id = user.http.new_model()
        if ending == "errored":
            user.http.call(f"sessions/{session}/finish", reason={"type": ending}, detail=MARKUP)
        else:
            sweeps.expire(guarded.state_dir, session)
        page.goto(f"{guarded.url}/#runs/{run_id}")
        expect(page.locator("#run-head .badge")).to_have_text(word)
        expect(page.locator("#run-head")).to_contain_text(why)


def test_a_script_that_has_gone_quiet_is_not_shown_as_active(guarded, page, user):
    """Nothing sends heartbeats for this session, as if its script had ended without closing its client."""
    _, run_id = user.http.new_model()
    sign_in(page, f"{guarded.url}/#runs/{run_id}", user.key)
    expect(page.locator("#run-head .badge")).to_have_text("silent")
    expect(page.locator("#run-head")).to_contain_text("It may have ended, or crashed.")


def test_a_hung_server_and_a_hung_worker_are_announced_in_view(guarded, page, sweep):
    sign_in(page, f"{guarded.url}/#runs/{sweep.ids[-1]}", sweep.key)
    shown(page, "time/step", sweeps.LONG_STEPS)
    alert = page.get_by_role("alert")
    guarded.process.send_signal(signal.SIGSTOP)
    try:
        expect(alert).to_contain_text(re.compile("has not answered for .* What you see is from"))
        expect(alert).to_be_in_viewport()
        expect(page.locator(".tile b").first).to_be_hidden()
    finally:
        guarded.process.send_signal(signal.SIGCONT)
    expect(alert).to_be_hidden()
    page.route("**/stats", lambda route: route.fulfill(json=route.fetch().json() | {"worker_silent_seconds": 7}))
    expect(alert).to_contain_text("The worker has been silent for 7 s")
    page.unroute_all(behavior="wait")
    page.route("**/api/**", lambda route: route.abort())
    expect(alert).to_contain_text("does not answer. What you see is from")


def test_a_checkpoint_is_downloaded_and_deleted(guarded, page, user):
    train(user.trainer)
    path = user.trainer.save_state(MARKUP, user_metadata={"note": MARKUP}).result().path
    sign_in(page, f"{guarded.url}/#checkpoints", user.key)
    row = page.locator("#checkpoint-table tbody tr")
    expect(row.locator("b")).to_have_text(MARKUP)
    expect(row.locator("li")).to_have_text(f"note {MARKUP}")
    expect(row.locator(".run a")).to_have_text(f"run {MARKUP}")
    expect(row.locator(".number").first).to_have_text("1")
    with page.expect_download() as download:
        row.get_by_role("button", name="Download").click()
    plain = "img-src-x-onerror-document.title-run-i"
    assert download.value.suggested_filename == f"run-{plain}-{plain}.tar"
    with tarfile.open(download.value.path()) as archive:
        assert "adapter_model.safetensors" in archive.getnames()
    row.get_by_role("button", name="Delete").click()  # Playwright declines the question.
    assert user.http.post("weights_info", json={"tinker_path": path}).status_code == 200
    questions = []
    page.once("dialog", lambda question: (questions.append(question.message), question.accept()))
    row.get_by_role("button", name="Delete").click()
    expect(page.locator("#checkpoint-table")).to_have_text("No checkpoints.")
    assert f"“{MARKUP}” of “run {MARKUP}” at step 1" in questions[0]
    assert user.http.post("weights_info", json={"tinker_path": path}).status_code == 404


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
    new_trainer(user.service, guarded, user_metadata={"head": "value"}).save_state("critic").result()
    recipients = [str(pyrage.x25519.Identity.generate().to_public())]
    sealed = {"model_id": user.http.new_model()[1], "path": "sealed", "age_encryption_recipients": recipients}
    user.http.wait(user.http.call("save_weights_external", **sealed))

    sign_in(page, f"{guarded.url}/#checkpoints", user.key)
    expect(page.locator("#checkpoint-table tbody tr")).to_have_count(4)
    opens = page.locator("#checkpoint-table").get_by_role("link", name="Playground")
    expect(opens).to_have_count(2)
    opens.first.click()
    labels = [f"{name} (step {step}, sampler) of run {MARKUP}" for name, step in [("late", 4), ("early", 2)]]
    expect(page.get_by_label("Left model").locator("option")).to_have_text(
        [f"{guarded.base_model} (base model)", *labels]
    )
    page.get_by_label("Left model").select_option(paths[0])
    user.trainer.save_weights_for_sampler("newest").result()
    expect(page.get_by_label("Right model")).to_contain_text("newest")
    expect(page.get_by_label("Right model")).to_have_value(paths[1])
    page.get_by_label("Your message").fill("t5 t6")
    page.get_by_label("Max tokens").fill("12")
    send = page.get_by_role("button", name="Send")
    send.click()
    expect(page.locator(".side .answer")).to_have_text(replies)

    expect(send).to_be_enabled()
    page.get_by_label("System prompt").fill("t7")
    page.get_by_label("Your message").fill("t5 " * 3000)
    with page.expect_request(lambda request: paths[0] in (request.post_data or "")) as request:
        send.click()
    turns = [(message["role"], message["content"].strip()) for message in request.value.post_data_json["messages"]]
    assert turns[:3] == [("system", "t7"), ("user", "t5 t6"), ("assistant", replies[0])] and len(turns) == 4
    expect(page.locator(".turn:last-child > p")).to_contain_text(["context", "context"])


def test_the_playground_sets_thinking_and_tool_calls_apart_and_knows_a_plain_model(guarded, page, user):
    def answer_with(route, *pieces):
        events = "".join(f"data: {json.dumps({'choices': [piece]})}\n\n" for piece in pieces)
        page.route(f"**/v1/{route}", lambda request: request.fulfill(body=f"{events}data: [DONE]\n\n"))
        page.get_by_label("Your message").fill(MARKUP)
        page.get_by_role("button", name="Send").click()

    # The tiny model has no markup in its vocabulary.
    sign_in(page, f"{guarded.url}/#playground", user.key)
    last = page.locator("#left-turns .turn:last-child .reply")
    in_text = ["<thi", f"nk>hm {MARKUP}</think>so", '<tool_call>{"name":"<i>"}</tool_call>']
    answer_with("chat/completions", *({"delta": {"content": piece}} for piece in in_text))
    expect(last.locator("> *")).to_have_text([f"Thinkinghm {MARKUP}", "so", 'Tool call{ "name": "<i>" }'])
    call = {"index": 0, "function": {"name": MARKUP, "arguments": "[1"}}
    rest = {"index": 0, "function": {"arguments": "]"}}
    answer_with(
        "chat/completions",
        {"delta": {"reasoning_content": "why", "tool_calls": [call]}},
        {"delta": {"tool_calls": [rest]}},
    )
    expect(last.locator("> *")).to_have_text(["Thinkingwhy", f"Tool call: {MARKUP}[ 1 ]"])

    assert user.http.get("dashboard/models").json() == {"models": [{"name": guarded.base_model, "prompt": "chat"}]}
    models = [
        {"name": "classifier", "prompt": None},
        {"name": "plain", "prompt": "text"},
        {"name": "b", "prompt": "chat"},
    ]
    page.route("**/dashboard/models", lambda request: request.fulfill(json={"models": models}))
    page.goto(f"{guarded.url}/?again#playground")
    expect(page.get_by_label("Left model").locator("option")).to_have_text(["plain (base model)", "b (base model)"])
    expect(page.get_by_label("Send as")).to_have_value("text")
    expect(page.get_by_label("System prompt")).to_be_hidden()
    answer_with("completions", {"text": "<i>reply"})
    expect(page.locator(".side .answer")).to_have_text(["<i>reply", "<i>reply"])


def test_every_base_model_has_its_runs_health_checkpoints_and_playground(two_bases, page):
    key = two_bases.keys.create("dashboard")
    service = connect(two_bases.url, key)
    prompt, greedy = [3, 5, 6, 0, 4], tinker.SamplingParams(max_tokens=8, temperature=0)
    paths, replies = [], []
    for name in two_bases.folders:
        trainer = service.create_lora_training_client(name, rank=4, seed=1).result()
        train(trainer)
        paths.append(trainer.save_weights_for_sampler("tuned").result().path)
        sampled = service.create_sampling_client(paths[-1]).result().sample(text(prompt), 1, greedy).result()
        replies.append(sampled.sequences[0].tokens)

    sign_in(page, two_bases.url, key)
    expect(page.locator("#run-table td.model")).to_have_text(["teacher", "qwen3"])
    page.locator("#run-filters").get_by_label("Base model").select_option(TEACHER)
    expect(page.locator("#run-table td.model")).to_have_text(["teacher"])
    expect(page.locator("#base-models td:first-child")).to_have_text([*two_bases.folders])
    states = page.locator("#base-models td:nth-child(2)")
    expect(states).to_have_text(["ready", "ready"])
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.locator("#base-models").evaluate("card => card.scrollWidth - card.clientWidth") == 0
    page.set_viewport_size({"width": 1400, "height": 1200})

    def teacher_is_down(route):
        stats = route.fetch().json()
        stats["base_models"][TEACHER]["ready"] = 0
        route.fulfill(json=stats)

    page.route("**/stats", teacher_is_down)
    expect(page.get_by_role("alert")).to_have_text(re.compile(f"^The worker of {TEACHER} is starting[^.]*[.]$"))
    expect(states).to_have_text(["ready", "not ready"])
    page.unroute_all(behavior="wait")

    page.get_by_role("link", name="Checkpoints").click()
    expect(page.locator("#checkpoint-table .run .muted")).to_have_text([TEACHER, two_bases.base_model])
    page.locator("#checkpoint-table").get_by_role("link", name="Playground").first.click()
    expect(page.get_by_label("Right model")).to_have_value(paths[1])
    page.get_by_label("Max tokens").fill("8")
    untrained = Reference(two_bases.folders[TEACHER]).greedy(prompt, 8)
    for left, reply in [(paths[0], replies[0]), (TEACHER, untrained)]:
        page.get_by_label("Left model").select_option(left)
        expect(page.locator(".side .answer")).to_have_count(0)
        page.get_by_label("Your message").fill("t5 t6")
        page.get_by_role("button", name="Send").click()
        words = [" ".join(f"t{token}" for token in tokens if token) for tokens in (reply, replies[1])]
        expect(page.locator(".side .answer")).to_have_text(words)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
    service.close("success").result()


def test_a_key_is_needed_and_shows_only_its_users_runs(guarded, page, user):
    sign_in(page, guarded.url, "tml-wrong")
    expect(page.get_by_role("alert")).to_contain_text("unknown or has been revoked")
    expect(page.locator("main")).to_be_hidden()
    sign_in(page, guarded.url, user.key)
    expect(page.locator("#run-table tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("API key").fill(guarded.keys.create("newcomer"))
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#run-table")).to_contain_text("No runs yet")
    page.goto(f"{guarded.url}/#runs/{user.trainer.model_id}")
    expect(page.get_by_role("alert")).to_contain_text("There is no training run")
    page.goto(f"{guarded.url}/#runs?run={user.trainer.model_id}")
    expect(page.locator("#legend")).to_contain_text("No such run")
    assert "onerror" not in page.content()


def test_without_keys_the_logged_url_opens_a_page_that_loads_nothing_from_elsewhere(server, guarded, page, caplog):
    with caplog.at_level(logging.INFO, "tinker"):
        trainer = new_trainer(connect(server.url), server)
    [url] = [message.split()[-1] for message in caplog.messages if message.startswith("Tinsmith dashboard")]
    page.goto(url)
    page.locator("#run-table td.name a").first.click()
    expect(page.locator("#run-head")).to_contain_text(trainer.model_id)
    loads = "async url => { const image = new Image(); image.src = url; return image.decode().then(() => 1, () => 0) }"
    assert [page.evaluate(loads, f"{one.url}/static/icon.svg") for one in (server, guarded)] == [1, 0]
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<i>'")
