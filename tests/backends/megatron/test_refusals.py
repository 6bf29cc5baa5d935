import dataclasses

import pytest
import torch

from tests.support.models import tiny_model
from tests.support.worker import FailedError, Worker
from tinsmith.backends.megatron import import_megatron
from tinsmith.backends.megatron.names import require_supported
from tinsmith.errors import UserError
from tinsmith.families import read_description
from tinsmith.families.blocks import MlpConfig
from tinsmith.protocol.settings import BackendConfig

pytestmark = pytest.mark.slow
PP2 = dict(pipeline_parallel_size=2)
EP2 = dict(expert_parallel_size=2)


@pytest.fixture(scope="module")
def configure():
    import_megatron()
    from tinsmith.backends.megatron.layout import transformer_config

    def configure(variant="qwen3", **config):
        return transformer_config(read_description(tiny_model(variant)), BackendConfig(**config), torch.float32)

    return configure


def overriding(**fields):
    return {"override_transformer_config": fields}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(tensor_parallel_size=3), "is 3, .* 4 attention heads"),
        (dict(pipeline_parallel_size=3), "4 layers do not divide into 3 pipeline stages"),
        (PP2 | dict(virtual_pipeline_parallel_size=3), "4 layers do not divide into 2 pipeline stages of 3 chunks"),
        (PP2 | dict(account_for_loss_in_pipeline_split=True), "4 layers, plus 1 for embedding or loss,"),
        (dict(virtual_pipeline_parallel_size=2), "virtual_pipeline_parallel_size needs a pipeline_parallel_size"),
        (dict(num_layers_in_last_pipeline_stage=2), "last_pipeline_stage needs a pipeline_parallel_size"),
        (PP2 | dict(num_layers_in_first_pipeline_stage=5), "take 5 layers, but the model has 4"),
        (dict(pipeline_parallel_size=3, num_layers_in_first_pipeline_stage=1), "middle stage: 3 must be divisible"),
        (PP2 | overriding(pipeline_model_parallel_layout="Et|t|t|tL"), "needs a virtual_pipeline_parallel_size of 2"),
        (PP2 | overriding(pipeline_model_parallel_layout="Et|tL"), "refuses this layout of 4 layers"),
        (PP2 | overriding(microbatch_group_size_per_vp_stage=4), "needs a virtual_pipeline_parallel_size above 1"),
        (overriding(no_such_field=1), "has no field no_such_field"),
        (overriding(attention_dropout=0.1), "cannot change attention_dropout; it can change"),
        (overriding(num_layers=2), "cannot change num_layers"),
        (overriding(sequence_parallel="no"), "key sequence_parallel: Input should be a valid boolean"),
        (overriding(sequence_parallel=True), "without tensor parallelism"),
        (overriding(recompute_granularity="full") | dict(gradient_checkpointing=False), "not both"),
        (overriding(recompute_method="blocks"), "recompute_method must be uniform or block"),
        (overriding(recompute_num_layers=None), "recompute_num_layers must be set"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_numbers(configure, config, message):
    with pytest.raises(UserError, match=message):
        configure(**config)


@pytest.mark.parametrize(
    ("variant", "config", "message"),
    [
        ("qwen3", EP2, "a qwen3 model has no experts"),
        ("qwen3-moe", dict(expert_parallel_size=3), "must divide the model's 8 experts"),
        ("qwen3-moe", dict(tensor_parallel_size=4), "an expert would be 64 by 6 numbers"),
        ("qwen3-moe", EP2 | overriding(moe_token_dispatcher_type="flex"), "must be alltoall or allgather"),
        ("qwen3-moe", overriding(moe_token_dispatcher_type="allgather"), "needs an expert_parallel_size above 1"),
        ("qwen3-moe", dict(EP2, tensor_parallel_size=2) | overriding(sequence_parallel=False), "must stay on"),
        ("qwen3.5-moe", dict(EP2, context_parallel_size=2), "context_parallel_size is 2, but the delta nets"),
    ],
)
def test_a_layout_of_experts_that_cannot_work_is_refused(configure, variant, config, message):
    with pytest.raises(UserError, match=message):
        configure(variant, **config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("moe_expert_capacity_factor", 1.25),
        ("moe_token_dropping", True),
        ("moe_aux_loss_coeff", 0.01),
        ("moe_z_loss_coeff", 0.001),
        ("moe_router_load_balancing_type", "aux_loss"),
        ("moe_router_dtype", None),
        ("moe_grouped_gemm", True),
        ("expert_tensor_parallel_size", 2),
    ],
)
def test_what_would_drop_tokens_add_a_loss_or_be_ignored_is_refused_by_name(configure, key, value):
    with pytest.raises(UserError, match=f"cannot change {key};"):
        configure("qwen3-moe", **EP2, **overriding(**{key: value}))


def test_the_dispatcher_can_be_chosen_and_the_routers_settings_repeated(configure):
    fields = dict(moe_token_dispatcher_type="allgather", moe_router_dtype="fp32", moe_router_load_balancing_type="none")
    config = configure("qwen3-moe", **EP2, **overriding(**fields))
    assert {key: getattr(config, key) for key in fields} == fields


def test_overrides_reach_megatron_and_may_repeat_a_fixed_value(configure):
    fields = dict(recompute_granularity="full", recompute_method="block", recompute_num_layers=3, hidden_dropout=0.0)
    config = configure(**overriding(**fields))
    assert {key: getattr(config, key) for key in fields} == fields


def test_layers_of_different_sizes_and_unknown_blocks_are_refused():
    class MambaConfig(MlpConfig):
        pass

    arch = read_description(tiny_model("qwen2-windows"))
    require_supported(arch)
    *others, last = arch.layers
    for mlp, message in [(MlpConfig(64, 48), "layers 0 and 3 differ"), (MambaConfig(64, 96), "has no Mamba block")]:
        with pytest.raises(UserError, match=message):
            require_supported(arch.with_layers([*others, dataclasses.replace(last, mlp=mlp)]))


@pytest.mark.long
def test_a_model_too_large_for_the_device_is_refused_before_it_is_loaded(tmp_path):
    config = (tiny_model("qwen3") / "config.json").read_text()
    for key, old, new in (("num_hidden_layers", 4, 400), ("intermediate_size", 96, 4_000_000)):
        config = config.replace(f'"{key}": {old}', f'"{key}": {new}')
    (tmp_path / "config.json").write_text(config)
    refusal = r"would take [\d.e+]+ GiB on each device, where [\d.]+ GiB are free; raise tensor"
    with pytest.raises(FailedError, match=refusal) as caught, Worker(tmp_path, "megatron"):
        pass
    assert caught.value.by_user
