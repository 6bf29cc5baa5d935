"""Comparing with what the release recorded, and running the command line."""

import os
import subprocess
import sys

import pytest
import torch

from tests.released.client import TOKENS
from tests.support.reference import log_softmax, sequence_logits


def assert_as_recorded(found, expected, where="result"):
    """Numbers may differ by rounding, and a reply may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key}: {found}"
            assert_as_recorded(found[key], value, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_as_recorded(found[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=2e-5, abs=1e-4), where
    else:
        assert found == expected, where


@torch.no_grad()
def scores_of(model):
    """What a pass over `TOKENS` gives, from a model of transformers: logprobs, or a classifier's values."""
    outputs = sequence_logits(model, TOKENS[:-1])
    if hasattr(model, "score"):
        return outputs[:, 0].tolist()
    return log_softmax(outputs)[range(len(outputs)), TOKENS[1:]].tolist()


def tinsmith(*arguments, env, cwd=None, status=0):
    """Returns all that the command printed."""
    command = [sys.executable, "-m", "tinsmith", *arguments]
    ended = subprocess.run(command, env=os.environ | env, cwd=cwd, capture_output=True, text=True)
    printed = ended.stdout + ended.stderr
    assert ended.returncode == status, printed
    assert "Traceback" not in printed
    return printed
