"""What a reply is worth by a rule, or by a reward model. The user's own functions are in `reward_functions.py`."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from tinsmith.errors import UserError
from tinsmith.rl.boxed import boxed_is_right, expected_latex
from tinsmith.rl.judging import Judge, Reply, Verdict
from tinsmith.rl.problems import Problem

if TYPE_CHECKING:
    import tinker

    from tinsmith.rl.prompts import Chat

# Such as 12, 1,200.5 or .5. NUMBER adds a dollar sign, and a minus sign where that is not a subtraction.
DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
NUMBER = rf"(?:(?<![\w)])[-\u2212])?\$?{DIGITS}"
RULES = {"gsm8k": re.compile(rf"####\s*({NUMBER})"), "last_number": re.compile(f"({NUMBER})")}


def find_number(rule: str, text: str) -> Decimal | None:
    """The last number that a rule finds, so that "$1,200.00" equals "1200"."""
    found = RULES[rule].findall(text)
    return _decimal(found[-1]) if found else None


def _decimal(number: str) -> Decimal:
    return Decimal(re.sub(r"[$,]", "", number).replace("\u2212", "-"))


def expected_number(problem: Problem) -> Decimal:
    """The answer is a number, or a worked solution that ends in `#### number`."""
    text = str(problem.ground_truth).rpartition("####")[2].strip()
    text = re.sub(r"(?<=\d)[\u00a0\u202f](?=\d{3})", "", text)  # How some spreadsheets separate thousands.
    if not re.fullmatch(rf"\+?{NUMBER}([eE][-+]?\d+)?\.?", text):
        raise UserError(
            f"{problem.where}: the answer {text[-60:]!r} is not a number such as 1234.5; "
            "correct it, or judge replies with your own reward.file."
        )
    return _decimal(text.removesuffix("."))


def check_answer(rule: str, problem: Problem) -> None:
    """Refuse an answer that no reply could match under this rule."""
    if rule == "boxed":
        expected_latex(problem)
    else:
        expected_number(problem)


def rule_scorer(rule: str) -> Judge:
    """Gives 1 if what the rule finds in the model's last turn is the answer, and 0 if not."""

    def is_right(reply: Reply) -> bool:
        if rule == "boxed":
            return boxed_is_right(reply.last_turn, reply.problem)
        return find_number(rule, reply.last_turn) == expected_number(reply.problem)

    return Judge(lambda replies: [Verdict(float(is_right(reply))) for reply in replies])


def model_scorer(service: "tinker.ServiceClient", model: str, chat: "Chat") -> Judge:
    """A sequence classifier reads each conversation as text, in its own template and tokens."""
    from tinsmith.rl.learners import read_values

    # An adapter that has never been trained changes nothing, and is the cheapest way to reach the model's own head.
    client = service.create_lora_training_client(model, rank=1, user_metadata={"head": "value"}).result()
    model_config = json.loads((chat.folder / "config.json").read_text(encoding="utf-8-sig"))
    padding = model_config.get("pad_token_id")

    def encode(reply: Reply) -> list[int]:
        tokens = chat.encode([*reply.problem.messages, *reply.messages], reply_follows=False)
        while len(tokens) > 1 and tokens[-1] == padding:  # transformers scores the last token that is not padding.
            tokens.pop()
        return tokens

    def judge(replies: Sequence[Reply]) -> list[Verdict]:
        return [Verdict(float(values[-1])) for values in read_values(client, [encode(reply) for reply in replies])]

    return Judge(judge)
