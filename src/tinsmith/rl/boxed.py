r"""The rule for mathematics: a reply's last `\boxed{}` must equal the answer, as `math-verify` sees it."""

import re

from tinsmith.errors import UserError
from tinsmith.rl.problems import Problem

LONGEST_BARE_ANSWER = 200
"""In characters. A longer answer without a box is a worked solution, which no reply could equal."""


def last_box(text: str) -> str | None:
    """What the last box holds. `None` if there is none, or if it is never closed."""
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    inside = text[openings[-1].end() :]
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", inside):  # An escaped brace is matched only to be passed over.
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return inside[: brace.start()]
    return None


def expected_latex(problem: Problem) -> str:
    """The answer is LaTeX, or a worked solution with a box or a last `#### number`."""
    truth = problem.ground_truth
    if isinstance(truth, str | int | float):
        boxed = last_box(str(truth))
        if boxed:
            return boxed
        bare = str(truth).rpartition("####")[2].strip().strip("$")
        if 0 < len(bare) <= LONGEST_BARE_ANSWER:
            return bare
    raise UserError(
        f"{problem.where}: the answer {str(truth)[-60:]!r} is neither a short formula nor a solution with a "
        r"\boxed{} result; correct it, or judge replies with your own reward.file."
    )


def boxed_is_right(reply: str, problem: Problem) -> bool:
    """It must run on the main thread, where `math-verify` can give up on a formula after five seconds."""
    from math_verify import LatexExtractionConfig, parse, verify  # It imports SymPy, which takes a second.

    expected = expected_latex(problem)
    found = last_box(reply)
    if found is None:
        return False
    latex_only = [LatexExtractionConfig(boxed_match_priority=0)]
    gold, answer = (parse(rf"\boxed{{{formula}}}", latex_only) for formula in (expected, found))
    return bool(verify(gold, answer))
