"""The JSON requests that carry no tokens, as SDK 0.22 to 0.43 send them."""

import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from tinsmith.errors import UserError
from tinsmith.protocol.training import Adam
from tinsmith.protocol.wire.bodies import brief
from tinsmith.protocol.wire.fields import Count, Metadata, Options, Request, Text
from tinsmith.weights.parameters import ModelSpec

Texts = Annotated[list[Text], Field(max_length=256)]
Moment = Annotated[AwareDatetime, Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))]
FinishReason = Literal["success", "errored", "interrupted"]


def _only_adamw(config: dict[str, Any]) -> dict[str, Any]:
    name = config.get("type", "adamw")
    if name != "adamw":
        raise ValueError(f"The optimiser {brief(str(name))} is not supported; Tinsmith trains with adamw")
    return config


OptimizerChoice = Annotated[dict[str, Any], AfterValidator(_only_adamw)]


class CreateSession(Request):
    tags: Texts = Field(default_factory=list)
    user_metadata: Metadata = Field(default_factory=dict)
    sdk_version: Text = ""
    project_id: Text | None = None
    display_name: Text | None = None


class InSession(Request):
    session_id: Text


class Reason(Request):
    type: FinishReason


class FinishSession(Request):
    reason: Reason
    detail: Annotated[str, AfterValidator(lambda text: text[:4096].replace("\0", ""))] | None = None


class AssignProject(Request):
    project_id: Text


class LoraConfig(Options):
    rank: int = Field(ge=0, lt=2**31)
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True

    def spec(self, head: Literal["logits", "value"] = "logits") -> ModelSpec:
        chosen = self.train_attn, self.train_mlp, self.train_unembed
        if not any(chosen):
            raise UserError("At least one of train_attn, train_mlp and train_unembed must be true.")
        if self.rank == 0 and not all(chosen):
            raise UserError("rank=0 trains every weight, so train_attn, train_mlp and train_unembed must stay true.")
        seed = secrets.randbits(63) if self.seed is None else self.seed % 2**63
        return ModelSpec(self.rank, seed, self.train_attn, self.train_mlp, self.train_unembed, head)


class NewModel(InSession):
    model_seq_id: Count
    base_model: Text | None = None
    user_metadata: Metadata = Field(default_factory=dict)
    optimizer_config: OptimizerChoice | None = None

    def head(self) -> Literal["logits", "value"] | None:
        match self.user_metadata.get("head"):
            case "logits" | "value" | None as head:
                return head
            case other:
                raise UserError(f"user_metadata has the head '{brief(other)}'; a head is 'logits' or 'value'.")


class CreateModel(NewModel):
    lora_config: LoraConfig


class LoadWeights(Request):
    path: Text
    optimizer: bool = False


class ResumeModel(NewModel, LoadWeights):
    pass


class OfModel(Request):
    model_id: Text


class Turn(OfModel):
    """Enough of a training request to acknowledge it."""

    seq_id: Count | None = None


class MaybeOfModel(Request):
    model_id: Text | None = None


class AdamParams(Options):
    learning_rate: float = Field(Adam.learning_rate, ge=0)
    beta1: float = Field(Adam.beta1, ge=0, lt=1)
    beta2: float = Field(Adam.beta2, ge=0, lt=1)
    eps: float = Field(Adam.eps, gt=0)
    weight_decay: float = Field(Adam.weight_decay, ge=0)
    grad_clip_norm: float = Field(Adam.grad_clip_norm, ge=0)


class OptimStep(Request):
    adam_params: AdamParams | None = None
    optimizer_params: OptimizerChoice | None = None

    def adam(self) -> Adam:
        if self.adam_params is None:
            raise UserError("optim_step needs adam_params.")
        return Adam(**{name: getattr(self.adam_params, name) for name in AdamParams.model_fields})


class SaveWeights(Request):
    path: Text | None = None
    ttl_seconds: Count | None = None
    overwrite: bool = False
    user_metadata: Metadata = Field(default_factory=dict)
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"
    age_encryption_recipients: Texts | None = None


class CreateSampler(InSession):
    sampling_session_seq_id: Count
    base_model: Text | None = None
    model_path: Text | None = None


class OfSampler(Request):
    sampling_session_id: Text
    cloned_sampler_id: Count = 0


class OfFuture(Request):
    request_id: Text


class PollSampler(Request):
    target: OfSampler
    prev_cursor: Count = 0
    timeout: Annotated[float, Field(ge=0)] | None = None


class Listing(Request):
    limit: int = Field(20, ge=0, lt=2**31)
    offset: int = Field(0, ge=0, lt=2**31)
    project_id: Text | None = None


class OfCheckpoint(Request):
    tinker_path: Text


class SetTimeToLive(Request):
    ttl_seconds: Count | None


class CopyWeights(Request):
    source_path: Text
    destination_project_id: Text | None = None
    ttl_seconds: Count | None = None
    session_id: Text | None = None
    model_seq_id: Count | None = None


class StartUpload(Request):
    base_model: Text
    lora_config: LoraConfig
    destination_project_id: Text | None = None


class FinishUpload(Request):
    upload_id: Text


class SearchOwner(Request):
    type: Literal["own", "accessible", "user"] = "own"
    owner_urns: Texts = Field(default_factory=list)


class Search(Options):
    project_ids: Texts | None = None
    user_metadata: Metadata = Field(default_factory=dict)
    owner: SearchOwner = Field(default_factory=SearchOwner)
    limit: int = Field(50, ge=1, le=200)


class SessionStatus(Request):
    type: Literal["active", "cancelled", "failed", "client_finished"]
    reasons: list[FinishReason] | None = None


class SessionCursor(Request):
    last_created_at: Moment
    last_session_id: Text


class SearchSessions(Search):
    session_id: Text | None = None
    display_name: Text | None = None
    statuses: list[SessionStatus] | None = None
    cursor: SessionCursor | None = None


class CheckpointCursor(Request):
    last_created_at: Moment
    last_checkpoint_uuid: Text


class SearchCheckpoints(Search):
    checkpoint_type: Literal["training", "sampler", "external"] | None = None
    base_models: Texts | None = None
    cursor: CheckpointCursor | None = None
