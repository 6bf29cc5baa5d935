import json
import shutil

import pytest

from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.rl.config.reinforcement import Data
from tinsmith.rl.problems import Problem
from tinsmith.rl.prompts import Chat, encode_prompts
from tinsmith.weights.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "t7 t8"}]


def test_the_tokenizer_is_that_of_the_file_whatever_the_model_type():
    chat = Chat(
        str(tiny_model("qwen2")), "{{ messages[0].content }} {{ eos_token }}{% if tools is none %} t9{% endif %}"
    )
    assert chat.encode(MESSAGES) == [7, 8, 0, 9]
    assert chat.decode([7, 8, 0]) == "t7 t8"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% if %}", "not valid Jinja, in line 1"), ("{{ raise_exception('No.') }}", "line 3: .* refused .* No.")],
)
def test_a_template_that_fails_is_named(template, message):
    with pytest.raises(UserError, match=message):
        chat = Chat(str(tiny_model("qwen2")), template)
        encode_prompts([Problem(MESSAGES, 1, where="line 3")], chat, Data(train=["a.csv"]))


def test_a_reply_stops_at_the_tokens_of_the_model_and_of_its_tokenizer(tmp_path):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 0, 10**6]}))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "t5"}))
    chat = Chat(str(folder))
    assert chat.stop_tokens == [0, 5, 9]
    assert chat.decode([7, 8, 5]) == "t7 t8"


def template_for(*roles):
    """It skips other roles, as Qwen's do. It also changes the text: no reasoning, and no spaces at the ends."""
    return (
        f"{{% for m in messages if m.role in {list(roles)} %}}{{{{ m.role }}}}:"
        "{{ 'call' if m.tool_calls else m.content.split('</think>')[-1] | trim }};{% endfor %}"
    )


def render(tmp_path, template, *messages):
    shutil.copy(tiny_model("qwen2") / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    return Tokenizer(tmp_path).render(messages, {})


def said(role, content="a", **others):
    return {"role": role, "content": content, **others}


@pytest.mark.parametrize(("role", "older"), [("developer", "system"), ("ipython", "tool")])
def test_a_role_that_the_template_skips_gets_its_older_name(tmp_path, role, older):
    assert render(tmp_path, template_for("user", older), said(role), said("user")) == f"{older}:a;user:a;"
    assert render(tmp_path, template_for("user", older, role), said(role), said("user")) == f"{role}:a;user:a;"


def test_a_role_that_the_template_fails_on_gets_its_older_name(tmp_path):
    """As in Qwen3.5's template."""
    strict = (
        "{% for m in messages %}{{ m.role if m.role in ['system', 'user'] else raise_exception('No.') }}"
        ":{{ m.content }};{% endfor %}"
    )
    assert render(tmp_path, strict, said("developer"), said("user", "")) == "system:a;user:;"
    with pytest.raises(UserError, match="refused these messages: No"):
        render(tmp_path, strict, said("developer"), said("tool"))


@pytest.mark.parametrize("role", ["system", "developer", "assistant", "tool", "ipython"])
def test_a_message_that_the_template_drops_is_refused_even_if_another_has_its_words(tmp_path, role):
    with pytest.raises(UserError, match=f"leaves out message 2, whose role is '{role}'"):
        render(tmp_path, template_for("user"), said("user"), said(role))


def test_a_system_message_that_the_template_writes_only_before_a_final_question_stays_there(tmp_path):
    as_mistral = (
        "{% for m in messages if m.role != 'system' %}[{% if loop.last and m.role == 'user' "
        "and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}]{% endfor %}"
    )
    asked = [said("system", "s"), said("user", "u"), said("assistant"), said("user", "v")]
    assert render(tmp_path, as_mistral, *asked) == "[u][a][s\n\nv]"
    assert render(tmp_path, as_mistral, *asked, said("assistant"), said("tool", "t")) == "[u][a][s\n\nv][a][t]"
    with pytest.raises(UserError, match="leaves out message 1"):
        render(tmp_path, template_for("user", "assistant"), *asked, said("assistant"))


def test_a_message_that_the_template_only_rewrites_is_not_refused(tmp_path):
    messages = said("system", ""), said("assistant", "<think>b</think> a "), said("assistant", tool_calls=[{}])
    assert render(tmp_path, template_for("assistant"), *messages) == "assistant:a;assistant:call;"


def test_the_users_own_template_may_drop_a_message_with_a_warning():
    chat = Chat(str(tiny_model("qwen2")), "{{ messages[-1].content }}")
    with pytest.warns(UserWarning, match="leaves out message 1, whose role is 'system'"):
        assert chat.encode([said("system", "t9"), *MESSAGES]) == [7, 8]
