"""Earlier tool calls in a chat, as its template gets them."""

import json

import pytest

from tests.support.models import tiny_model
from tinsmith.api.openai.messages import Message
from tinsmith.errors import UserError
from tinsmith.weights.tokenizer import Tokenizer

TEMPLATE = "{% for call in messages[0].tool_calls %}{{ (call.function or call).arguments | tojson }}{% endfor %}"
ARGUMENTS = {"city": "Tromsø", "days": 2}


def rendered(call, template=TEMPLATE):
    message = Message(role="assistant", tool_calls=[call])
    return Tokenizer(tiny_model("qwen3"), template).render([message.for_template()], {})


@pytest.mark.parametrize(("given", "meant"), [(json.dumps(ARGUMENTS), ARGUMENTS), (ARGUMENTS, ARGUMENTS), ("", {})])
def test_arguments_are_encoded_once(given, meant):
    function = {"name": "weather", "arguments": given}
    assert rendered({"type": "function", "function": function}) == json.dumps(meant, ensure_ascii=False)
    assert rendered(function) == json.dumps(meant, ensure_ascii=False)


@pytest.mark.parametrize("expression", ["ARGUMENTS", "'' + ARGUMENTS", "ARGUMENTS + ''", "ARGUMENTS ~ ''"])
def test_a_template_that_expects_text_gets_the_clients(expression):
    template = "{{ " + expression.replace("ARGUMENTS", "messages[0].tool_calls[0].function.arguments") + " }}"
    assert rendered({"function": {"name": "weather", "arguments": '{"days":2}'}}, template) == '{"days":2}'


@pytest.mark.parametrize("given", ['{"city":', "[]", "[" * 10**5], ids=["cut", "list", "deep"])
def test_arguments_that_are_no_object_are_refused(given):
    with pytest.raises(UserError, match="tool call must be a JSON object"):
        rendered({"function": {"name": "weather", "arguments": given}})


def test_a_message_from_openais_client_reaches_the_template_as_the_model_wrote_it():
    function = {"arguments": "{}", "name": "weather", "parsed_arguments": {}}
    template = "{{ messages[0].tool_calls[0].function | tojson }}"
    assert rendered({"function": function}, template) == '{"name": "weather", "arguments": {}}'
    message = Message(role="assistant", content="Hi", reasoning="Hm", tool_calls=[]).for_template()
    assert (message["reasoning_content"], "tool_calls" in message) == ("Hm", False)


def test_half_a_surrogate_pair_stays_an_escape():
    assert rendered({"function": {"name": "weather", "arguments": '{"a": "\\ud800"}'}}) == '{"a": "\\ud800"}'
