"""The real `openai` client against the server."""

import numpy as np
import openai
import pytest

from tests.api.helpers import PROMPT, close, logprobs, new_trainer, trained
from tests.support.models import VOCAB
from tinsmith.launch import connect

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
MESSAGES = [{"role": "system", "content": "t20"}, {"role": "user", "content": [{"type": "text", "text": "t30 t31"}]}]
RENDERED = [2, 20, 0, 3, 30, 31, 0, 4]


def spelt(tokens):
    return " ".join(f"t{token}" for token in tokens)


@pytest.fixture(scope="module", params=["/v1", "/oai/api/v1"])
def client(request, guarded):
    return openai.OpenAI(base_url=guarded.url + request.param, api_key=guarded.alice, max_retries=0)


def test_chat_is_the_models_greedy_reply_with_its_logprobs(client, guarded, base):
    reply = client.chat.completions.create(
        model=guarded.base_model,
        messages=MESSAGES,
        temperature=0,
        max_completion_tokens=5,
        logprobs=True,
        top_logprobs=2,
    )
    tokens, [choice] = base.greedy(RENDERED, 5), reply.choices
    table = base.logprobs(RENDERED + tokens[:-1])[-5:]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", spelt(tokens), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 5)
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    close([entry.logprob for entry in choice.logprobs.content], table.max(1))
    close([[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content], -np.sort(-table)[:, :2])


def test_a_stream_adds_up_to_the_whole_reply_and_never_shows_the_stop(client, guarded):
    request = {"model": guarded.base_model, "messages": MESSAGES, "max_tokens": 8, "n": 2, "seed": 4, "logprobs": True}
    free = client.chat.completions.create(**request).choices[0].message.content
    request["stop"] = stop = free[free.index(" ", 8) + 2 :][:6]
    whole = client.chat.completions.create(**request)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (free[: free.index(stop)], "stop")
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert pieces[0].delta.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        streamed = [entry.token for piece in pieces for entry in piece.logprobs.content]
        assert streamed == [entry.token for entry in choice.logprobs.content]


def test_completions_of_several_prompts_as_text_or_tokens(client, guarded, base):
    request, prompts = {"model": guarded.base_model, "max_tokens": 3, "temperature": 0}, [PROMPT, [40]]
    expected = [" " + spelt(base.greedy(prompt, 3)) for prompt in prompts]
    for given in (prompts, [spelt(prompt) for prompt in prompts]):
        assert [choice.text for choice in client.completions.create(**request, prompt=given).choices] == expected
    chunks = client.completions.create(**request, prompt=PROMPT, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_a_checkpoint_is_listed_and_scores_its_echo(client, guarded):
    trainer = trained(connect(guarded.url, guarded.alice), guarded)
    path = trainer.save_weights_for_sampler("chat;v2").result().path
    assert {guarded.base_model, path} <= {model.id for model in client.models.list()}
    assert client.models.retrieve(path).owned_by == "alice"
    for model in (path, f"{guarded.base_model};{path}", f"{path};{guarded.base_model}"):
        [choice] = client.completions.create(model=model, prompt=PROMPT, max_tokens=0, echo=True, logprobs=1).choices
        assert (choice.text, choice.logprobs.text_offset[:3]) == (spelt(PROMPT), [0, 2, 5])
        assert choice.logprobs.token_logprobs[0] is None
        close(choice.logprobs.token_logprobs[1:], logprobs(trainer))


def test_every_checkpoint_that_answers_is_listed(guarded):
    alice, bob = (openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=key) for key in (guarded.alice, guarded.bob))
    service = connect(guarded.url, guarded.alice)
    state = new_trainer(service, guarded).save_state("with-optimiser").result().path
    assert state in {model.id for model in alice.models.list()}
    assert state not in {model.id for model in bob.models.list()}
    service.create_rest_client().publish_checkpoint_from_tinker_path(state).result()
    assert state in {model.id for model in bob.models.list()}
    assert bob.completions.create(model=state, prompt=PROMPT, max_tokens=1).usage.completion_tokens == 1
    service.create_rest_client().delete_checkpoint_from_tinker_path(state).result()
    assert state not in {model.id for model in alice.models.list()}


def test_the_end_token_ends_a_reply_and_is_not_shown(client, guarded):
    request = {"prompt": "t5", "n": 128, "max_tokens": 16, "temperature": 100, "seed": 1, "stop": "never"}
    choices = client.completions.create(model=guarded.base_model, **request).choices
    assert any(choice.finish_reason == "stop" for choice in choices)
    assert not any("t0" in choice.text.split() for choice in choices)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "gpt-4o"}, openai.NotFoundError, "gpt-4o.* is not served here"),
        ({"model": "tinker://a/weights/b", "stream": True}, openai.NotFoundError, "does not exist"),
        ({"max_tokens": 2048}, openai.BadRequestError, "context length of 2048"),
        ({"logit_bias": {str(VOCAB): 5}}, openai.BadRequestError, "logit_bias"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, openai.BadRequestError, "has no tools"),
        ({"response_format": {"type": "json_object"}}, openai.BadRequestError, "tokenizer cannot be held to a format"),
        ({"store": True}, openai.BadRequestError, "store"),
    ],
)
def test_what_would_be_ignored_is_refused(client, guarded, options, error, message):
    with pytest.raises(error, match=message):
        client.chat.completions.create(
            **{"model": guarded.base_model, "messages": MESSAGES, "presence_penalty": 0} | options
        )
