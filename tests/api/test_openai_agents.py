"""The real `openai` client as an agent uses it, against a checkpoint of a random model that can spell any text."""

from typing import Literal

import openai
import pydantic
import pytest

from tests.api.chats import QUESTION, schema_format
from tests.api.helpers import trained
from tests.support.chats import write_chat_model
from tinsmith.launch import LocalServer, connect
from tinsmith.weights.tokenizer import Tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    days: int = pydantic.Field(ge=1, le=7)


class Verdict(pydantic.BaseModel):
    umbrella: bool
    forecasts: list[Weather] = pydantic.Field(min_length=1, max_length=2)
    note: str | None = pydantic.Field(max_length=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def server(folder):
    with LocalServer(str(folder)) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="tml-local", max_retries=0)


@pytest.fixture(scope="module")
def common(server, folder):
    """Its biases make the model think, and soon stop thinking."""
    path = trained(connect(server.url), server).save_weights_for_sampler("agent").result().path
    token_id = Tokenizer(folder).token_id
    return {
        "model": path,
        "seed": 1,
        "max_tokens": 1200,
        "logit_bias": {token_id("<think>"): 20, token_id("</think>"): 2},
    }


def test_a_tool_loop_ends_in_a_parsed_answer(client, common, folder):
    tools = [openai.pydantic_function_tool(Weather)]
    messages = list(QUESTION)
    for _ in range(2):
        [choice] = client.chat.completions.parse(
            messages=messages, tools=tools, tool_choice="required", **common
        ).choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            assert isinstance(call.function.parsed_arguments, Weather)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Rain."})

    last = {"tools": tools, "tool_choice": "none", "response_format": Verdict, "extra_body": {"return_token_ids": True}}
    reply = client.chat.completions.parse(messages=messages, **last, **common)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    tokenizer = Tokenizer(folder)
    assert f'"arguments": {call.function.arguments}}}' in tokenizer.decode(reply.prompt_token_ids)
    assert tokenizer.decode(reply.choices[0].token_ids).endswith(reply.choices[0].message.content + "<|end|>")


def test_streamed_parallel_calls_add_up_to_the_whole_reply(client, common):
    request = common | {"messages": QUESTION, "tools": [openai.pydantic_function_tool(Weather)], "n": 6}
    request |= {"tool_choice": "required", "extra_body": {"return_token_ids": True}}
    whole = client.chat.completions.parse(**request)
    with client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()

    def parts(choice):
        calls = [call.function.parsed_arguments for call in choice.message.tool_calls]
        return calls, getattr(choice.message, "reasoning_content", None), choice.finish_reason

    assert [parts(choice) for choice in streamed.choices] == [parts(choice) for choice in whole.choices]
    assert any(len(choice.message.tool_calls) > 1 for choice in whole.choices)
    assert any(thinking for _, thinking, _ in map(parts, whole.choices))
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    ids = [token for chunk in chunks for piece in chunk.choices if piece.index == 5 for token in piece.token_ids]
    assert ids == whole.choices[5].token_ids


def test_the_clients_stream_helper_counts_each_token_of_each_choice_once(client, common):
    request = common | {"messages": QUESTION, "n": 6, "max_tokens": 5, "logprobs": True}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot

    def tokens(choice):
        return choice.index, [entry.token for entry in choice.logprobs.content]

    assert [chunk.choices[0].index for chunk in chunks[:6]] == list(range(6))
    assert [tokens(choice) for choice in streamed.choices] == [tokens(choice) for choice in whole.choices]


def test_a_completion_is_steered_and_has_its_token_ids(client, server):
    extra = {"return_token_ids": True, "stop_token_ids": [31]}
    options = {"logit_bias": {30: 100, 31: 70}, "frequency_penalty": 2, "temperature": 0, "max_tokens": 40}
    choices = client.completions.create(
        model=server.base_model, prompt=[[8], [9, 9]], extra_body=extra, **options
    ).choices
    assert [choice.prompt_token_ids for choice in choices] == [[8], [9, 9]]
    for choice in choices:
        *repeated, last = choice.token_ids
        assert (set(repeated), last, choice.finish_reason, len(choice.text)) == ({30}, 31, "stop", len(repeated))


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_schema_is_a_bad_request(client, common, stream):
    bad = schema_format({"type": "string", "format": "postcode"})
    with pytest.raises(openai.BadRequestError, match="response_format cannot be enforced: Unknown format: postcode"):
        client.chat.completions.create(messages=QUESTION, response_format=bad, stream=stream, **common)
