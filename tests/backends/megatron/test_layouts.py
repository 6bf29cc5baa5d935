"""Each layout against transformers, PEFT and torch. The families take turns, and so do tied and untied embeddings."""

import pytest

from tests.contract import parity, prefixes, trainer
from tests.support.models import tiny_model
from tests.support.worker import Worker

TP2, PP2, CP2 = dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2), dict(context_parallel_size=2)
VPP2 = PP2 | dict(virtual_pipeline_parallel_size=2)
SAMPLER_TP2 = dict(sampler_tensor_parallel_size=2)
ONE_KV_HEAD = dict(num_key_value_heads=1)
TIED = dict(tie_word_embeddings=True)
SIX_LAYERS = dict(num_hidden_layers=6)
THREE_HEADS = dict(num_attention_heads=3, num_key_value_heads=1, head_dim=16)
UNEVEN = dict(pipeline_parallel_size=4, num_layers_in_first_pipeline_stage=1, num_layers_in_last_pipeline_stage=1)
COUNTED = dict(account_for_embedding_in_pipeline_split=True, account_for_loss_in_pipeline_split=True)


def layout(name, variant, config, sizes=None, mark=pytest.mark.long, **overrides):
    return pytest.param(
        (variant, sizes or {}, config | {"override_transformer_config": overrides}), id=name, marks=mark
    )


LAYOUTS = [
    layout("tp2", "qwen3", TP2),
    layout("pp2-vpp2", "qwen2-windows", VPP2 | SAMPLER_TP2, TIED, mark=pytest.mark.slow),
    layout("dp2", "llama", dict(data_parallel_size=2, max_lora_adapters=1, offload=True)),
    layout("pp2", "qwen2", PP2 | dict(gradient_checkpointing=True, max_tokens_per_micro_batch=24)),
    layout("cp2", "mistral", CP2, THREE_HEADS, recompute_granularity="selective"),
    layout("tp2-whole-sequences", "llama-linear", TP2, sequence_parallel=False),
    layout("pp2-vpp2-untied", "llama", VPP2 | SAMPLER_TP2, ONE_KV_HEAD, microbatch_group_size_per_vp_stage=3),
    layout("pp2-counting-ends", "llama", PP2 | COUNTED),
    layout("pp2-vpp2-bare-ends", "qwen2", VPP2, pipeline_model_parallel_layout="E|ttt|t|L"),
    layout("tp2-pp2-vpp2", "llama-linear", TP2 | VPP2 | dict(gradient_checkpointing=True)),
    layout("pp3-vpp2", "qwen2", VPP2 | dict(pipeline_parallel_size=3), SIX_LAYERS),
    layout("dp2-pp2", "qwen3", PP2 | dict(data_parallel_size=2)),
    layout("pp4-uneven", "qwen3", UNEVEN, SIX_LAYERS),
    layout("tp4", "qwen2", dict(tensor_parallel_size=4)),
    layout("tp2-pp2-vpp2-cp2", "qwen3-yarn", TP2 | VPP2 | CP2, TIED),
]


@pytest.fixture(scope="module", params=LAYOUTS)
def worker(request):
    variant, sizes, config = request.param
    with Worker(tiny_model(variant, **sizes), "megatron", **config) as worker:
        yield worker


class TestLora(parity.LoraParity, parity.SamplerParity):
    test_a_shared_pass = trainer.TrainerContract.test_tenants_ranks_losses_and_widths_share_a_pass
    test_whole_datums = trainer.TrainerContract.test_gradients_add_up_however_the_batch_is_split
    test_a_nan_tenant = trainer.TrainerContract.test_a_nan_tenant_harms_neither_its_neighbours_nor_its_successor


class TestSharedPrefixes(prefixes.SharedPrefixes):
    pass


class TestFullWeights(parity.FullWeightsParity, parity.FullWeightsSamplerParity):
    test_a_new_model = trainer.FullWeightsContract.test_a_new_full_model_is_the_base_model
    test_a_shared_pass = trainer.FullWeightsContract.test_full_models_and_an_adapter_share_a_pass


class TestUnevenLora(parity.UnevenLoraParity):
    pass


class TestValueHead(parity.ValueHeadParity):
    test_a_shared_pass = trainer.ValueHeadContract.test_critics_and_an_actor_share_a_pass


class TestFullValue(parity.FullValueParity):
    pass


@pytest.mark.long
class TestTiedRewardModel(parity.ValueHeadParity, trainer.RewardModelContract):
    """Its configuration says that the embedding is tied, but the last stage has no output layer to tie it to."""

    @pytest.fixture(scope="class")
    @classmethod
    def worker(cls):
        with Worker(tiny_model("qwen3", classifier=True), "megatron", **PP2) as worker:
            yield worker

    def test_all_the_weights_train(self, folder, create):
        parity.FullValueParity().test_scores_gradients_and_three_steps_match_the_reference(folder, create)
