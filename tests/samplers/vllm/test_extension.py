"""What can be tested of the extension without vLLM."""

import pytest
import torch

from tinsmith.samplers.vllm.extension.tinsmith_vllm import _replaced


class Sampler(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generators = {0: "generator"}

    @staticmethod
    def gather_logprobs():
        return "vLLM's"


@pytest.mark.parametrize("name", ["generators", "gather_logprobs"])
def test_a_replaced_attribute_or_method_is_put_back_after_an_error(name):
    sampler = Sampler()
    before = dict(vars(sampler))
    with pytest.raises(KeyError), _replaced(sampler, name, "ours"):
        assert getattr(sampler, name) == "ours"
        raise KeyError
    assert vars(sampler) == before
    assert sampler.gather_logprobs() == "vLLM's"
