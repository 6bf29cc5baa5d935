"""Everything that the engine stores in its journal. Users' state folders hold these names, so none of them may change.

`docs/reliability.md` says how to add a record, a field or an upgrade step.
"""

from tinsmith.engine import outcomes, requests
from tinsmith.engine.catalog.checkpoints import Source
from tinsmith.engine.catalog.runs import StepRecord
from tinsmith.engine.catalog.uploads import UPLOAD, Upload
from tinsmith.engine.futures import OUTCOME
from tinsmith.engine.sampling.samplers import SAMPLER, Sampler
from tinsmith.engine.sampling.service import SAMPLE, SampleRequest
from tinsmith.engine.sampling.stability import RECORD
from tinsmith.engine.supervisor.server_deaths import DEATHS
from tinsmith.engine.training.recorder import OPEN_STEP, STEP, OpenStep
from tinsmith.engine.training.request_log import BROKEN, FINISHED, FINISHED_UP_TO, ORIGIN, REQUEST, Origin
from tinsmith.protocol import images, sampling, training
from tinsmith.store.codec import Codec, Upgrade
from tinsmith.store.formats import MODEL_SPEC, RecordFormat

KINDS = (
    ORIGIN,
    REQUEST,
    FINISHED,
    OUTCOME,
    SAMPLER,
    SAMPLE,
    RECORD,
    UPLOAD,
    FINISHED_UP_TO,
    BROKEN,
    DEATHS,
    STEP,
    OPEN_STEP,
)

RECORDS = (
    # Models, and the requests to them.
    MODEL_SPEC,
    RecordFormat("Origin", Origin, ["spec", "key", "seq", "parts"]),
    RecordFormat("Begin", requests.Begin, []),
    RecordFormat("Forward", requests.Forward, ["examples", "backward", "layout", "spans"]),
    RecordFormat(
        "Examples",
        training.Examples,
        ["lengths", "tokens", "targets", "loss", "config", "inputs", "temperature", "entropy_coefficient", "images"],
    ),
    RecordFormat("Image", images.Image, ["start", "rows", "columns", "content", "sha256"]),
    RecordFormat("Optimize", requests.Optimize, ["adam"]),
    RecordFormat("Adam", training.Adam, ["learning_rate", "beta1", "beta2", "eps", "weight_decay", "grad_clip_norm"]),
    RecordFormat(
        "SaveCheckpoint",
        requests.SaveCheckpoint,
        ["kind", "name", "ttl_seconds", "overwrite", "user_metadata", "recipients"],
    ),
    RecordFormat("MakeSampler", requests.MakeSampler, ["number", "inflight"]),
    RecordFormat("Load", requests.Load, ["path", "optimizer"]),
    RecordFormat("Unload", requests.Unload, []),
    RecordFormat("Rejected", requests.Rejected, ["message"]),
    # Outcomes.
    RecordFormat("Failure", outcomes.Failure, ["message", "by_user"]),
    RecordFormat("Created", outcomes.Created, ["model_id"]),
    RecordFormat("Loaded", outcomes.Loaded, ["model_id", "path"]),
    RecordFormat("Unloaded", outcomes.Unloaded, ["model_id"]),
    RecordFormat(
        "Scored", outcomes.Scored, ["scores", "lengths", "loss", "metrics", "layout", "token_losses", "entropies"]
    ),
    RecordFormat("Stepped", outcomes.Stepped, ["metrics"]),
    RecordFormat("Saved", outcomes.Saved, ["path", "kind", "size"]),
    RecordFormat("SamplerMade", outcomes.SamplerMade, ["sampler_id"]),
    RecordFormat("Sampled", outcomes.Sampled, ["result", "prompt_length", "layout"]),
    # Samplers, sample requests and their results.
    RecordFormat(
        "Sampler", Sampler, ["id", "snapshot", "full", "source", "model_id", "seq", "inflight", "joined", "unpublished"]
    ),
    RecordFormat("Source", Source, ["path", "blob", "exported"]),
    RecordFormat("SampleRequest", SampleRequest, ["job", "record", "layout"]),
    RecordFormat(
        "SampleJob",
        sampling.SampleJob,
        [
            "snapshot",
            "prompt",
            "max_tokens",
            "seed",
            "num_samples",
            "temperature",
            "top_k",
            "top_p",
            "stop_tokens",
            "stop_strings",
            "top_k_logprobs",
            "scoring",
            "stream",
            "steering",
            "images",
        ],
    ),
    RecordFormat(
        "Steering",
        sampling.Steering,
        ["logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "grammar", "min_p"],
    ),
    RecordFormat("Grammar", sampling.Grammar, ["lark", "end_tokens", "vocab_size", "option"]),
    RecordFormat("PromptScoring", sampling.PromptScoring, ["first", "top_k", "targets", "alternatives"]),
    RecordFormat("SampleResult", sampling.SampleResult, ["completions", "prompt", "cached_tokens"]),
    RecordFormat("Completion", sampling.Completion, ["tokens", "logprobs", "stop_reason", "top_k"]),
    RecordFormat("PromptScores", sampling.PromptScores, ["logprobs", "top_k", "targets", "alternatives"]),
    RecordFormat("TokenScores", sampling.TokenScores, ["ids", "logprobs"]),
    # The figures of runs, on their way to the database.
    RecordFormat("StepRecord", StepRecord, ["seq", "step", "time", "total_tokens", "loss_fn", "loss_sum", "figures"]),
    RecordFormat("OpenStep", OpenStep, ["seq", "sums", "loss_fn", "forwards"]),
    # Uploads.
    RecordFormat("Upload", Upload, ["id", "owner", "spec", "project_id", "deadline", "files"]),
)

UPGRADES: tuple[Upgrade, ...] = ()
"""The first leads from version 1 to 2, and so on. Steps are only ever appended."""

CODEC = Codec(RECORDS, UPGRADES)
