"""What to say of a key that the config does not have. A wrong hint does more harm than none."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel

_TABLE = """
model.path model.partial_pretrain model_name model_name_or_path base_model -> model
model_revision -> revision
model.lora_adapter_path -> start_from
adv_estimator -> algorithm
total_epochs num_train_epochs num_epochs n_epochs -> epochs
total_training_steps max_steps -> steps
default_local_dir -> output_dir
train_files dataset_name -> data.train
val_files -> data.validation
prompt_key multiturn.messages_key data.messages_key -> data.prompt_column
response_key -> data.completion_column
max_prompt_length rollout.prompt_length -> data.max_prompt_tokens
data.max_length max_length max_seq_length -> data.max_tokens
filter_overlong_prompts data.truncation -> data.overlong
apply_chat_template_kwargs -> data.chat_template_kwargs
custom_chat_template -> data.chat_template
assistant_only_loss completion_only_loss -> data.train_on
data.train_batch_size -> rollout.prompts_per_step update.batch_size
rollout.n num_generations -> rollout.samples_per_prompt
max_response_length rollout.response_length max_completion_length -> rollout.max_tokens
rollout.temperature -> rollout.temperature
rollout.top_p -> rollout.top_p
rollout.top_k -> rollout.top_k
val_kwargs.n -> validation.samples_per_prompt
val_kwargs.temperature -> validation.temperature
critic.optim.lr critic.lr -> critic.learning_rate
critic.model.lora_rank -> critic.lora_rank
cliprange_value -> critic.clip_range
critic_warmup -> ppo.critic_warmup_steps
optim.lr actor.lr lr -> actor.learning_rate
optim.lr_warmup_steps -> actor.warmup_steps
optim.lr_scheduler_type optim.warmup_style optim.lr_scheduler lr_scheduler_type -> actor.decay
optim.min_lr_ratio -> actor.final_fraction
optim.weight_decay -> actor.weight_decay
actor.grad_clip optim.clip_grad max_grad_norm -> actor.grad_clip_norm
model.lora_rank lora_r -> actor.lora_rank
clip_ratio -> actor.clip_low actor.clip_high
clip_ratio_low -> actor.clip_low
clip_ratio_high epsilon_high -> actor.clip_high
clip_ratio_c -> actor.dual_clip
policy_loss.loss_mode -> actor.loss
entropy_coeff -> actor.entropy_coefficient
ppo_epochs num_iterations -> update.epochs
ppo_mini_batch_size -> update.mini_batches
loss_agg_mode -> update.aggregation
algorithm.gamma -> ppo.gamma
algorithm.lam -> ppo.lam
norm_adv_by_std_in_grpo -> grpo.divide_by_std
kl_loss_coef kl_coef -> kl.coefficient
beta -> dpo.beta kl.coefficient
use_kl_loss use_kl_in_reward -> kl.apply_to
kl_loss_type kl_penalty -> kl.estimator
kl_ctrl.target_kl -> kl.target
kl_ctrl.horizon -> kl.horizon
filter_groups.enable -> dapo.dynamic_sampling
filter_groups.metric -> dapo.filter_by
max_num_gen_batches -> dapo.max_rounds
overlong_buffer.len -> dapo.overlong_buffer
overlong_buffer.penalty_factor -> dapo.overlong_penalty
custom_reward_function.path -> reward.file
custom_reward_function.name -> reward.function
reward_kwargs -> reward.kwargs
reward_model.model.path -> reward.model
tool_config_path -> tools.file
max_assistant_turns -> tools.max_turns
actor.strategy -> server.backend
ppo_max_token_len_per_gpu -> server.backend_config.max_tokens_per_micro_batch
ppo_micro_batch_size_per_gpu micro_batch_size_per_gpu -> server.backend_config.train_micro_batch_size
save_freq save_steps -> checkpoint.every
max_actor_ckpt_to_keep save_total_limit -> checkpoint.keep
test_freq eval_steps -> validation.every
val_before_train -> validation.before_training
trainer.project_name -> logging.wandb_project
trainer.log_val_generations -> logging.rollouts
"""
COUNTERPARTS = {
    foreign: ours.split()
    for foreigns, ours in (line.split(" -> ") for line in _TABLE.strip().splitlines())
    for foreign in foreigns.split()
}
"""How keys of verl and TRL end, and the keys that do their work here."""
_REMARKS = {"update.mini_batches": ", which is a number of mini-batches and not their size"}


def hint_for(key: str, value: Any, schema: type[BaseModel]) -> str:
    """The end of a sentence that refuses `key`, or nothing. A `value` that is a table is searched for known keys."""
    known = all_keys(schema)
    for leaf in _leaves(key, value):
        counterparts = _counterparts(leaf, known)
        if counterparts:
            remark = _REMARKS.get(counterparts[0], "")
            return f"; the counterpart of {leaf} is {' with '.join(counterparts)}{remark}"
    nearest = _misspelt(key, value, known) or _misplaced(key, value, known)
    return f"; the nearest is {' or '.join(nearest)}" if nearest else ""


def all_keys(section: type[BaseModel]) -> list[str]:
    keys = list(section.model_fields)
    for name, field in section.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):  # A section may be optional.
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in all_keys(kind)]
    return keys


def _leaves(key: str, value: Any) -> Iterator[str]:
    if not isinstance(value, Mapping) or (key.endswith("kwargs") and not key.endswith("val_kwargs")):
        yield key
        return
    for name, inner in value.items():
        yield from _leaves(f"{key}.{name}", inner)


def _counterparts(key: str, known: list[str]) -> list[str]:
    """The longest ending counts. verl's critic has many keys of the same name as its actor's."""
    parts = key.lstrip("+").split(".")
    endings = [".".join(parts[start:]) for start in range(len(parts))]
    ending = next((ending for ending in endings if ending in COUNTERPARTS), None)
    if ending is None or (ending == "beta" and key not in ("beta", "kl.beta")):
        return []
    ours = COUNTERPARTS[ending]
    if parts[0] in ("critic", "reward_model") and not ending.startswith(parts[0]):
        ours = [name.replace("actor.", f"{parts[0]}.") for name in ours if name != "model"]
    return [name for name in ours if name in known]


def _misspelt(key: str, value: Any, known: list[str]) -> list[str]:
    """The key in the same section whose name differs in a letter or two. A table can only be meant as a section."""
    section, _, name = key.rpartition(".")
    siblings = {other.rpartition(".")[2]: other for other in known if other.rpartition(".")[0] == section}
    close = difflib.get_close_matches(name.lower().replace("-", "_"), siblings, n=2, cutoff=0.8)
    # Such as beta for beta1 and beta2, where nothing says which is meant.
    if len(close) > 1 and _similarity(name, close[0]) == _similarity(name, close[1]):
        return []
    return [siblings[other] for other in close[:1] if _is_section(siblings[other], known) == isinstance(value, Mapping)]


def _misplaced(key: str, value: Any, known: list[str]) -> list[str]:
    """The keys of the same name. If several sections have one, it may mean something else in each."""
    leaf = next(_leaves(key, value), key)
    name = leaf.rpartition(".")[2]
    namesakes = [other for other in known if other.rpartition(".")[2] == name and not _is_section(other, known)]
    return namesakes if len(namesakes) == 1 or leaf == name else []


def _is_section(key: str, known: list[str]) -> bool:
    return any(other.startswith(f"{key}.") for other in known)


def _similarity(name: str, other: str) -> float:
    return difflib.SequenceMatcher(None, name, other).ratio()
