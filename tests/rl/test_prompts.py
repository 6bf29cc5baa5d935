import json
import shutil

import pytest

from tests.support.models import tiny_model
from tinsmith.errors import UserError
from tinsmith.rl.config import Data
from tinsmith.rl.problems import Problem
from tinsmith.rl.prompts import Chat, encode_prompts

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
