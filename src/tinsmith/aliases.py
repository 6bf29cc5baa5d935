"""Keeps every released public name importable after it has been moved or renamed.

`TABLE` lists the changes, without the leading `tinsmith.`. Tinsmith's own code uses only the new names. A module gets
its aliases when it is imported, and an alias imports its target only when it is used.

    old.module -> new.module                      The whole module moved.
    old.module: A B -> new.module                 These names moved.
    old.module: Old -> new.module: New            A name changed.
    new.module: Class.old -> Class.new            A method, attribute or field changed its name.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

TABLE = """
api.openai.choices: Piece -> api.openai.choices: ChoiceDelta
api.openai.choices: Speller -> api.openai.choices: Detokenizer
api.openai.requests: PlainText -> api.openai.tools: ResponseFormat
api.openai.requests: StreamOptions -> api.openai.generation
api.openai.requests: TextPart -> api.openai.messages

backends.fsdp.budget -> backends.fsdp.memory
backends.fsdp.budget: UNFUSED FEW_TOKENS -> backends.memory
backends.fsdp.budget: Budget plan_together -> retired.torch_backends
backends.fsdp.parallel_trainer: share -> retired.batches
backends.fsdp.trainer: Model -> backends.tenant: TenantState
backends.jax.adapters: Bank -> backends.jax.adapters: AdapterSlots
backends.jax.adapters: by_block -> backends.jax.adapters: ByBlock
backends.jax.adapters: by_token -> backends.jax.adapters: ByToken
backends.jax.decoder: Adapt rms_norm -> backends.jax.operations
backends.jax.decoder: Decoder -> retired.jax_backend
backends.jax.decoding: Cache NOWHERE read_pages write_pages -> backends.jax.kv_cache
backends.jax.drawing: BLOCK -> backends.jax.drawing: TOKENS_PER_RANGE
backends.jax.drawing: likeliest -> backends.jax.drawing: top_logprobs
backends.jax.drawing: look_up -> backends.jax.drawing: target_logprobs
backends.jax.layout: round_up -> batching.packed
backends.jax.packing: Piece plan assemble -> retired.jax_backend
backends.jax.passes: Kept -> backends.jax.passes: Activations
backends.jax.tensors: Arrays STACKED -> backends.jax.stacking
backends.jax.tensors: NAME VOCABULARY_FIRST locate split_layers axes_of -> retired.jax_backend
backends.jax.tiles: HIDDEN -> backends.jax.tiles: MASKED
backends.jax.trainer: Kind -> backends.jax.trainer: BatchKind
backends.jax.trainer: Model -> backends.jax.trainer: Tenant
backends.megatron.batches: Piece MicroBatch deal count_tokens within -> retired.batches
backends.megatron.checkpoint: OUTER_KEYS LINEARS -> backends.megatron.names
backends.megatron.checkpoint: LAYER_KEYS -> retired.megatron_backend
backends.megatron.memory: largest -> devices.collectives
backends.megatron.memory: Budget plan_budget -> retired.megatron_backend
backends.megatron.pipeline: Pass -> retired.megatron_backend
backends.megatron.stage: Slot -> backends.megatron.stage: BufferRange
backends.megatron.tenants: Tenant -> backends.megatron.tenants: new_tenant
backends.megatron.tenants: LAYER_NUMBER -> retired.megatron_backend
backends.micro_batches: micro_batches rejoin -> retired.batches

engine.checkpoints -> engine.catalog.checkpoints
engine.core: SAMPLE_WINDOW -> engine.runtime: SEQUENCES_PER_SESSION
engine.driver -> engine.training.driver
engine.driver: WEIGHTS WITH_OPTIMIZER WRITES -> engine.training.saving
engine.driver: Shared -> retired.engine
engine.exports -> engine.catalog.exports
engine.history -> engine.catalog.history
engine.lane -> engine.training.request_log
engine.lane: Job -> engine.training.job
engine.lane: Lane -> engine.training.request_log: RequestLog
engine.passes -> engine.training.passes
engine.process -> engine.supervisor.process
engine.replay -> engine.training.recovery
engine.replay: Debt -> engine.training.attempt: ReplayCost
engine.runs -> engine.catalog.runs
engine.runs: RunInfo owned_run in_projects -> store.runs
engine.samplers -> engine.sampling.samplers
engine.sampling: SAMPLE TENANT_REQUESTS SERVER_REQUESTS SERVER_BYTES CLONE_NUMBERS Sampling -> engine.sampling.service
engine.sampling: Ticket -> engine.sampling.service: SampleIds
engine.scoring -> engine.training.scoring
engine.snapshots -> engine.sampling.snapshots
engine.stability -> engine.sampling.stability
engine.tasks: is_cancelled -> retired.engine
engine.training: MODEL_REQUESTS MODEL_BYTES SERVER_BYTES Training -> engine.training.service
engine.uploads -> engine.catalog.uploads
engine.window -> engine.sampling.limits
engine.window: Windows -> engine.sampling.limits: SequenceLimits
engine.worker -> engine.supervisor.worker
engine.worker: NARROWING -> engine.supervisor.isolation
engine.worker: GUILTY -> engine.supervisor.isolation: POISON_MESSAGE
engine.worker: Suspicion -> engine.supervisor.isolation: CrashRecord

kernels.attention: positions_in -> batching.packed
kernels.attention: BLOCK -> kernels.attention_blocks
kernels.attention_triton: LOG2_E -> kernels.pointwise_triton
kernels.paged_attention_triton: DECODE DECODE_PROGRAMS DecodeAttention -> kernels.decode_attention_triton
kernels.paged_attention_triton: MAX_SPLITS -> retired.tables
kernels.paged_attention: KVCache Spans -> kernels.paged_attention_common
kernels.sampling: BLOCK COLDEST Draws inverse_temperature -> kernels.sampling_common

models.adapter: FUSED -> retired.tables
models.collectives -> devices.collectives
models.collectives: BUCKET_BYTES -> backends.gather
models.collectives: Share assemble_all global_norm -> retired.torch_backends
models.decoder: Attend Projection Attention Mlp -> models.blocks
models.decoder: Batch -> models.blocks: ForwardContext
models.device -> devices.device
models.full_model -> backends.fsdp.full_model
models.loading: OUTER NORMS sources -> retired.tables
models.loading: stored_shapes count_weights -> weights.parameters
models.optimizer -> backends.optimizer
models.parking -> devices.offload
models.parking: Parked -> devices.offload: HostCopy
models.sharding: BY_VOCABULARY BY_OUTPUTS BY_INPUTS KEYS_AND_VALUES HEAD_NORMS -> retired.tables
models.tensors -> devices.tensors
models.trained_adapter -> backends.tenant
models.trained_adapter: HOST Residents -> retired.torch_backends

rl.config: Located Files Fraction Beta Section Server Learner Checkpoint Logging -> rl.config.shared
rl.config: Data Rollout Reward Actor Critic Ppo Grpo Update Kl Validation Config -> rl.config.reinforcement
rl.learners: Metrics -> rl.algorithm
rl.learners: open_model adam -> rl.models
rl.rewards: Scorer -> rl.judging
rl.rewards: SLOW_REWARD_SECONDS CONCURRENT_REWARDS function_scorer -> rl.reward_functions
rl.trainer: Outcome timed -> rl.algorithm
rl.trainer: Task -> rl.collector
rl.problems: Messages ROLES -> rl.data.messages
rl.text_files: MARKS -> retired.tables

protocol.settings: VllmSettings -> protocol.settings: RemoteSamplerSettings

samplers.builtin.admission: Group -> samplers.builtin.admission: SequenceGroup
samplers.builtin.build: CPU_SEATS -> samplers.builtin.build: CPU_MAX_SEQUENCES
samplers.builtin.build: GPU_SEATS -> samplers.builtin.build: GPU_MAX_SEQUENCES
samplers.builtin.jobs: Sample -> samplers.builtin.jobs: Sequence
samplers.builtin.runner: Batch -> samplers.builtin.runner: DecodeBatch
samplers.builtin.runner: Drawn -> samplers.builtin.runner: DecodeOutput
samplers.builtin.runner: Piece -> samplers.builtin.runner: PrefillChunk
samplers.builtin.scheduler: Flight -> samplers.builtin.scheduler: InFlightStep
samplers.builtin.seats -> samplers.builtin.running
samplers.builtin.seats: Seats -> samplers.builtin.running: RunningBatch
samplers.vllm.checks -> samplers.remote.checks
samplers.vllm.checks: EXTENDED Abilities -> samplers.vllm.abilities
samplers.vllm.connection -> samplers.remote.connection
samplers.vllm.connection: Turn -> samplers.remote.connection: WeightsGroup
samplers.vllm.dialect: UnavailableError HungError -> samplers.remote.client
samplers.vllm.dialect: DONE -> samplers.remote.http
samplers.vllm.dialect: Models -> samplers.remote.client: ServerInfo
samplers.vllm.dialect: Piece -> samplers.remote.client: ReplyChunk
samplers.vllm.dialect: TEMPERATURES is_native -> samplers.vllm.abilities
samplers.vllm.dialect: Client -> samplers.vllm.dialect: VllmClient
samplers.vllm.fleet -> samplers.remote.pool
samplers.vllm.fleet: Fleet -> samplers.vllm.dialect: VllmPool
samplers.vllm.jobs -> samplers.remote.jobs
samplers.vllm.jobs: Ending -> samplers.remote.jobs: StopChecker
samplers.vllm.jobs: Job -> samplers.remote.jobs: RemoteJob
samplers.vllm.process: GUARDED RESTART_SECONDS -> samplers.remote.process
samplers.vllm.sampler -> samplers.remote.sampler
samplers.vllm.sampler: Bystander -> samplers.remote.sampler: FollowerSampler
samplers.vllm.sampler: Running -> samplers.remote.sampler: RunningJob
samplers.vllm.sampler: VllmSampler -> samplers.remote.sampler: RemoteSampler
samplers.vllm.snapshots -> samplers.remote.snapshots
samplers.vllm.snapshots: Store -> samplers.remote.snapshots: SnapshotStore

weights.architecture: HEADS -> families
weights.architecture: read_json -> families.config
weights.architecture: ROPE_TYPES Rope -> families.rope
weights.checkpoint: NOT_COMPARED -> retired.tables
weights.peft: CHOICES UNDERSTOOD -> weights.peft_config
weights.parameters: Shape EMBEDDING UNEMBEDDING VALUE_HEAD lora_names -> families.tensors

worker.follower -> worker.ranks.follower
worker.group -> worker.ranks.group
worker.group: Group -> worker.ranks.group: RankGroup
worker.joining -> worker.ranks.joining
worker.joining: SECRET SHORTEST_SECRET GREETING TOKEN_BYTES read_secret -> worker.ranks.handshake
worker.joining: Member -> worker.ranks.joining: Follower
worker.joining: admit_members -> worker.ranks.joining: admit_followers
worker.leader -> worker.ranks.leader
worker.link: Link -> worker.link: EngineLink
worker.relay -> worker.ranks.relay
worker.relay: Invocation Stream OwnWeights -> worker.ranks.calls
worker.with_vllm -> worker.remote_sampler
worker.with_vllm: build_with_vllm -> worker.remote_sampler: build_with_remote_sampler

backends.jax.decoding: Rows.seats -> Rows.sequence_slots
backends.megatron.stage: Stage.piece -> Stage.view
backends.megatron.stage: Stage.slots -> Stage.ranges
engine.sampling.snapshots: Snapshot.suspicion -> Snapshot.crash_record
engine.supervisor.isolation: CrashRecord.blame -> CrashRecord.note_crash
engine.supervisor.isolation: CrashRecord.company -> CrashRecord.max_concurrency
engine.supervisor.isolation: CrashRecord.guilt -> CrashRecord.strikes
engine.supervisor.isolation: CrashRecord.guilty -> CrashRecord.is_poison
engine.supervisor.isolation: CrashRecord.require_innocence -> CrashRecord.raise_if_poison
engine.supervisor.isolation: CrashRecord.verdict -> CrashRecord.message
engine.supervisor.worker: Call.company -> Call.max_concurrency
engine.supervisor.worker: Call.suspects -> Call.crash_records
engine.training.driver: Driver.lane -> Driver.log
engine.training.driver: Driver.restart -> Driver.rebuild
engine.training.job: Job.concluding -> Job.is_settled
engine.training.job: Job.suspicion -> Job.crash_record
engine.training.passes: Work.failed_in_company -> Work.failed_in_shared_pass
engine.training.passes: Work.suspicion -> Work.crash_record
engine.training.recovery: ReplayBudget.snapshot_under_way -> ReplayBudget.checkpoint_under_way
engine.training.recovery: ReplayBudget.snapshots -> ReplayBudget.checkpoints
engine.training.request_log: RequestLog.tell -> RequestLog.resolve
protocol.settings: WorkerSettings.vllm -> WorkerSettings.remote_sampler
samplers.builtin.admission: Admission.give_back_pages -> Admission.requeue_newest
samplers.builtin.admission: Admission.seat -> Admission.admit
samplers.builtin.admission: SequenceGroup.samples -> SequenceGroup.sequences
samplers.builtin.jobs: Job.make_samples -> Job.make_sequences
samplers.builtin.runner: DecodeBatch.seats -> DecodeBatch.slots
samplers.builtin.runner: Limits.seats -> Limits.max_sequences
samplers.builtin.running: RunningBatch.samples -> RunningBatch.sequences
samplers.builtin.running: RunningBatch.ticket -> RunningBatch.admission_ids
samplers.builtin.running: RunningBatch.vacant -> RunningBatch.free_slots
samplers.builtin.scheduler: InFlightStep.seats -> InFlightStep.slots
samplers.builtin.scheduler: InFlightStep.tickets -> InFlightStep.admission_ids
"""


class Aliases:
    """The aliases of one package's table, and the import hook that serves them."""

    def __init__(self, package: str, table: str) -> None:
        self.modules: dict[str, str] = {}
        """The new name of each module that moved."""
        self.names: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """For each module, the names that it no longer has, and where each is now: `module` or `module:Name`."""
        self.members: defaultdict[str, list[tuple[str, str, str]]] = defaultdict(list)
        """For each module, its renamed members: the class, the old name and the new name."""
        for line in table.splitlines():
            if line and not line.startswith("#"):
                self._add(package, line)

    def _add(self, package: str, line: str) -> None:
        left, right = line.split(" -> ")
        old_module, _, old_names = f"{package}.{left}".partition(": ")
        new_module, _, new_names = f"{package}.{right}".partition(": ")
        if not old_names:
            self.modules[old_module] = new_module
            parent, _, child = old_module.rpartition(".")
            self.names[parent][child] = new_module
        elif "." in old_names:
            class_name, old_member = old_names.split(".")
            self.members[old_module].append((class_name, old_member, right.rpartition(".")[2]))
        else:
            # The old and the new name of a moved module are one object, so its move must stand above this line.
            holder = self.modules.get(old_module, old_module)
            for old, new in zip(old_names.split(), (new_names or old_names).split(), strict=True):
                self.names[holder][old] = f"{new_module}:{new}"

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python asks this first on every import. A module that the table does not name is left to Python."""
        if name in self.modules:
            return ModuleSpec(name, _Loader(name, "", self))
        if name not in self.names and name not in self.members:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # It is gone, and its names went to several places.
            return ModuleSpec(name, _Loader(name, "", self), is_package=True)
        spec.loader = _Loader(name, spec.origin, self)
        return spec

    def add_to(self, module: ModuleType) -> None:
        if module.__name__ in self.names:
            vars(module)["__getattr__"] = functools.partial(self._look_up, module)
        for class_name, old, new in self.members.get(module.__name__, []):
            _alias_member(getattr(module, class_name), old, new)

    def _look_up(self, module: ModuleType, name: str) -> Any:
        """Python calls this only for a name that the module does not have."""
        moved = self.names[module.__name__]
        if name == "__all__":  # For `import *`.
            return [public for public in [*vars(module), *moved] if not public.startswith("_")]
        if name not in moved:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(moved[name])


class _Loader(SourceFileLoader):
    """Loads a module that the table names. One that has no file any more has an empty `path`."""

    def __init__(self, name: str, path: str, aliases: Aliases) -> None:
        super().__init__(name, path)
        self._aliases = aliases

    def exec_module(self, module: ModuleType) -> None:
        if self.name in self._aliases.modules:
            sys.modules[self.name] = importlib.import_module(self._aliases.modules[self.name])
            return
        if self.path:
            super().exec_module(module)
        self._aliases.add_to(module)


class _RenamedMember:
    """Passes reads and writes of a member's old name on to its new name."""

    def __init__(self, new: str) -> None:
        self._new = new

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self._new)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._new, value)


def _alias_member(owner: Any, old: str, new: str) -> None:
    """Where the constructor takes the new name as a keyword, it is made to take the old one too."""
    setattr(owner, old, _RenamedMember(new))
    constructor_name = "__new__" if issubclass(owner, tuple) else "__init__"
    constructor = getattr(owner, constructor_name)
    if new not in inspect.signature(constructor).parameters:
        return

    @functools.wraps(constructor)
    def accept_old_keyword(self: object, *arguments: Any, **keywords: Any) -> Any:
        if old in keywords:
            keywords[new] = keywords.pop(old)
        return constructor(self, *arguments, **keywords)

    setattr(owner, constructor_name, accept_old_keyword)


ALIASES = Aliases("tinsmith", TABLE)
