import numpy as np
import torch

from tests.contract.tools import assert_scores_close, frozen_reference, trained_weights
from tests.support.reference import sequence_logits
from tinsmith.families import read_description
from tinsmith.weights.checkpoint import write_checkpoint

TOKENS = np.arange(3, 500, 23)


def trained_checkpoint(folder, base, spec):
    entries = (("weights", name, tensor) for name, tensor in trained_weights(base, spec).items())
    write_checkpoint(folder, str(base), read_description(base), spec, 0, entries)
    return folder


@torch.no_grad()
def assert_same_function(model, other):
    assert_scores_close(*(sequence_logits(each.eval(), TOKENS).numpy() for each in (model, other)))


def assert_is_trained(model, base, spec):
    assert_same_function(model, frozen_reference(base, spec).model)
