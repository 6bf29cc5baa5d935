"""The grammar of a reply: its thinking, and then an answer in JSON, tool calls in the model's form, or either."""

from tinsmith.api.openai.lark import ANY_TEXT, Lark, literal, one_of
from tinsmith.api.openai.parameter_grammar import call_style, parameters_grammar
from tinsmith.api.openai.tools import CallRules, Schema, Tool
from tinsmith.errors import UserError
from tinsmith.protocol.sampling import Grammar
from tinsmith.weights.harmony import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START
from tinsmith.weights.replies import END_THINK, THINK, Thinking
from tinsmith.weights.tokenizer import Tokenizer
from tinsmith.weights.tool_calls import BareJson, CallForm, JsonList, TaggedParameters

ANSWER_STYLE = {"whitespace_pattern": r"[ \n\t]{1,40}"}
"""An answer may be indented. Without a bound, a weak model writes white space until `max_tokens`."""
COMPACT = {"item_separator": ", ?", "key_separator": ": ?"}
"""gpt-oss writes its calls without the spaces that its template puts in them."""
AFTER_THINKING = r"/\n{0,2}/"


def reply_grammar(
    tokenizer: Tokenizer,
    vocab_size: int,
    end_tokens: tuple[int, ...],
    answer: Schema | None,
    thinking: Thinking = Thinking.OVER,
    rules: CallRules | None = None,
    form: CallForm | None = None,
    harmony: bool = False,
) -> Grammar | None:
    """`None` if nothing is to be enforced. `answer` is the schema of `response_format`."""
    if answer is None and not (rules and rules.enforced):
        return None
    option = "response_format" if answer is not None else "tools"
    if rules and rules.required:
        option = "tool_choice"
    if not end_tokens:
        raise UserError(f"{option} cannot be enforced without a token that ends the reply.")

    lark = Lark(tokenizer, option)
    bodies = []
    if answer is not None and not (rules and rules.required):
        bodies.append(lark.json(answer, ANSWER_STYLE, "The schema of response_format"))
    if harmony:
        start = _harmony_messages(lark, bodies, rules)
    else:
        if rules and form:
            bodies += _bodies_with_calls(lark, rules, form, free_text=answer is None and not rules.required)
        start = f"{_thinking(lark, thinking)} {one_of(bodies)}"
    return Grammar(lark.finish(start), end_tokens, vocab_size, option)


def _harmony_messages(lark: Lark, answers: list[str], rules: CallRules | None) -> str:
    """Perhaps a message of free thinking, and then one with an answer or a call."""
    channel = lark.marker(CHANNEL)
    message = lark.marker(MESSAGE)
    if not answers and rules and not rules.required:
        answers = [lark.text_without(END)]
    endings = [f'{channel} "final" {message} {answer}' for answer in answers]
    if rules:
        for tool in rules.tools:
            recipient = literal(f"commentary to={FUNCTIONS}{tool.name} ")
            enforced = _as_enforced(tool, rules.required)
            arguments = lark.json(enforced.parameters, call_style(enforced) | COMPACT, _label(tool))
            endings.append(f'{channel} {recipient} {lark.marker(CONSTRAIN)} "json" {message} {arguments}')
    thinking = f'{channel} "analysis" {message} {lark.text_through(END)} {lark.marker(START)} "assistant"'
    return f"({thinking})? {one_of(endings)}"


def _thinking(lark: Lark, thinking: Thinking) -> str:
    """Thinking is free. Only what follows it is held to a form."""
    if thinking is Thinking.OVER:
        return ""
    rest = f"{lark.text_through(END_THINK)} {AFTER_THINKING}"
    if thinking is Thinking.OPEN:
        return rest
    return f"({lark.marker(THINK)} {rest})?"


def _bodies_with_calls(lark: Lark, rules: CallRules, form: CallForm, free_text: bool) -> list[str]:
    """With `free_text`, the model may answer in place of calling, or before it does."""
    opener = form.openers[0]
    calls = _calls_after_opener(lark, rules, form)
    if form.whole_answer:
        bodies = [f"{lark.marker(opener)}? {calls}"]
        if free_text:
            bodies.append(lark.terminal(rf"{ANY_TEXT} & ~(/\s*/ {one_of(map(literal, form.openers))} {ANY_TEXT})"))
        return bodies
    if free_text:
        return [lark.text_without(opener), f"{lark.text_through(opener)} {calls}"]
    return [f"{lark.marker(opener)} {calls}"]


def _calls_after_opener(lark: Lark, rules: CallRules, form: CallForm) -> str:
    call = lark.rule(one_of(_call(lark, tool, form, rules.required) for tool in rules.tools))
    if isinstance(form, BareJson):
        return _repeated(call, '"; "', rules.several)
    if isinstance(form, JsonList):
        calls = _repeated(call, '", "', rules.several)
        return f'/ ?\\[/ {calls} "]"'
    block = lark.rule(f'"\\n" {call} "\\n" {lark.marker(form.closer)}')
    return _repeated(block, f'"\\n" {lark.marker(form.openers[0])}', rules.several)


def _repeated(item: str, separator: str, several: bool) -> str:
    return f"{item} ({separator} {item})*" if several else item


def _as_enforced(tool: Tool, required: bool) -> Tool:
    """A tool that is not strict has its parameters enforced only if a call is required."""
    if tool.strict or required:
        return tool
    return Tool(tool.name, {"type": "object"}, strict=False)


def _label(tool: Tool) -> str:
    return f"The schema of the tool {tool.name}"


def _call(lark: Lark, tool: Tool, form: CallForm, required: bool) -> str:
    tool = _as_enforced(tool, required)
    label = _label(tool)
    if isinstance(form, TaggedParameters):
        opening = literal(f"<function={tool.name}>\n")
        return f'{opening} {parameters_grammar(lark, tool, label)} "</function>"'
    key = "parameters" if isinstance(form, BareJson) else "arguments"
    opening = literal(f'{{"name": "{tool.name}", "{key}": ')
    return f'{opening} {lark.json(tool.parameters, call_style(tool), label)} "}}"'
