"""The tool of grpo_calculator.toml."""

import ast
import operator

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calc(expression: str) -> str:
    """Work out an expression of numbers and + - * /."""
    try:
        return str(_value(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError):
        return "error"  # The model may try again. An exception would end its episode.


def _value(node: ast.expr) -> float:
    """What a model writes is never given to `eval`."""
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(left), _value(right))
    raise ValueError("not arithmetic")
