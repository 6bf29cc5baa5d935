"""A valid request for every route, aimed at one user's things."""

from types import SimpleNamespace

from tests.api.helpers import json_pass
from tinsmith.api.app import create_app

API, CHECKPOINT = "/api/v1", "/api/v1/training_runs/{run_id}/checkpoints/{kind}/{name}"
LORA = {"rank": 4}


def every_route():
    paths = create_app(engine=None).openapi()["paths"]
    return {(method.upper(), path) for path, methods in paths.items() for method in methods}


def make_things(http):
    session, model = http.new_model()
    saving = http.call("save_weights_external", model_id=model, path="private")
    sampler = http.call("create_sampling_session", session_id=session, sampling_session_seq_id=0)
    return SimpleNamespace(
        base_model=http.base_model,
        session=session,
        model=model,
        future=saving["request_id"],
        path=http.wait(saving).json()["path"],
        sampler=sampler["sampling_session_id"],
        upload=http.call("external_weights_upload_start", base_model=http.base_model, lora_config=LORA),
    )


def url_of(http, route, things):
    names = {"run_id": things.model, "session_id": things.session, "sampler_id": things.sampler, "token": "a.b.c"}
    name = things.path if "/models/" in route else "private"
    return http.base_url.join(route.format(**names, kind="external_weights", name=name))


def on_things(things):
    """The routes that name something, with their bodies."""
    model, session = {"model_id": things.model}, {"session_id": things.session}
    sampler, future = {"sampling_session_id": things.sampler}, {"request_id": things.future}
    params = {"max_tokens": 2, "seed": 1, "stop": ["t5"], "temperature": 0.5, "top_k": 3, "top_p": 0.9}
    targets = {"data": [3], "dtype": "int64", "shape": [1, 2], "sparse_crow_indices": [0, 1], "sparse_col_indices": [1]}
    sample = {"seq_id": 0, "prompt": {"chunks": [{"tokens": [5, 6]}]}, "sampling_params": params, "num_samples": 2}
    sample |= {"prompt_logprobs": True, "prompt_logprobs_last_n": 1, "target_prompt_logprobs": targets}
    sample |= {"topk_prompt_logprobs": 1, "topk_sample_logprobs": 1, "prompt_alt_tokens_k": 1}
    save = model | {"path": "name", "ttl_seconds": 60, "overwrite": True, "user_metadata": {"a": "b"}}
    posts = {
        "asample": sampler | sample,
        "cancel_future": future,
        "copy_weights": {"source_path": things.path, "destination_project_id": "p", "ttl_seconds": 60},
        "create_model": session | {"model_seq_id": 1, "base_model": things.base_model, "lora_config": LORA},
        "create_sampling_session": session | {"sampling_session_seq_id": 1, "model_path": things.path},
        "external_weights_upload_finish": {"upload_id": things.upload["upload_id"]},
        "forward": model | {"forward_input": json_pass()},
        "forward_backward": model | {"forward_backward_input": json_pass()},
        "get_info": model,
        "join_sampling_session": sampler,
        "load_weights": model | {"path": things.path, "optimizer": False},
        "optim_step": model | {"adam_params": {"learning_rate": 0.0, "beta1": 0.5, "grad_clip_norm": 1.0}},
        "retrieve_future": future,
        "retrieve_futures": {"target": sampler | {"cloned_sampler_id": 0}, "prev_cursor": 0, "timeout": 0},
        "save_weights": save,
        "save_weights_external": save | {"age_encryption_recipients": []},
        "save_weights_for_sampler": model | {"sampling_session_seq_id": 2, "kind": "inflight"},
        "session_heartbeat": session,
        "training_runs/{run_id}/log": {"step": 1, "metrics": {"a": 0.5}, "rollouts": [{"reply": "b"}]},
        "weights_info": {"tinker_path": things.path},
    }
    gets = [
        "samplers/{sampler_id}",
        "sessions/{session_id}",
        "training_runs/{run_id}",
        "training_runs/{run_id}/checkpoints",
        "training_runs/{run_id}/curve",
        "training_runs/{run_id}/history",
        "training_runs/{run_id}/overview",
        "training_runs/{run_id}/rollouts",
    ]
    generation = {"model": things.path, "n": 2, **params}
    chat = generation | {"messages": [{"role": "user", "content": "t5"}], "logprobs": True, "top_logprobs": 1}
    requests = {("POST", f"{API}/{name}"): body for name, body in posts.items()}
    requests |= {("GET", f"{API}/{name}"): None for name in gets}
    for prefix in ("/v1", "/oai/api/v1"):
        requests["POST", f"{prefix}/chat/completions"] = chat | {"chat_template_kwargs": {"a": 1}, "stream": True}
        requests["POST", f"{prefix}/completions"] = generation | {"prompt": [[5, 6]], "echo": True, "logprobs": 1}
        requests["GET", f"{prefix}/models/{{name}}"] = None
    return requests | {
        ("PUT", f"{API}/sessions/{{session_id}}/project"): {"project_id": "p"},
        ("PATCH", f"{API}/training_runs/{{run_id}}"): {"name": "a", "tags": ["b"], "hidden": False},
        ("GET", f"{CHECKPOINT}/archive"): None,
        ("GET", f"{CHECKPOINT}/external_weights_urls"): None,
        ("POST", f"{CHECKPOINT}/publish"): None,
        ("DELETE", f"{CHECKPOINT}/publish"): None,
        ("PUT", f"{CHECKPOINT}/ttl"): {"ttl_seconds": 3600},
    }


def destructive(things):
    return {
        ("DELETE", CHECKPOINT): None,
        ("POST", f"{API}/unload_model"): {"model_id": things.model},
        ("POST", f"{API}/sessions/{{session_id}}/finish"): {"reason": {"type": "success"}, "detail": "done"},
    }


def listings():
    """The routes that show a caller what they have."""
    moment, search = {"last_created_at": "2999-01-01T00:00:00Z"}, {"owner": {"type": "accessible"}, "limit": 200}
    return {
        ("GET", f"{API}/checkpoints"): None,
        ("GET", f"{API}/dashboard/checkpoints"): None,
        ("GET", f"{API}/dashboard/runs"): None,
        ("GET", f"{API}/sessions"): None,
        ("GET", f"{API}/training_runs"): None,
        ("GET", "/v1/models"): None,
        ("GET", "/oai/api/v1/models"): None,
        ("POST", f"{API}/checkpoints/search"): search | {"cursor": moment | {"last_checkpoint_uuid": "x"}},
        ("POST", f"{API}/sessions/search"): search | {"cursor": moment | {"last_session_id": "x"}, "user_metadata": {}},
    }


def impersonal(base_model):
    """The routes that concern nobody's things, or only the caller's key."""
    hosted = [
        "audit",
        "billing/usage/events",
        "billing/usage/checkpoints/current",
        "sessions/{session_id}/trace_export",
    ]
    bare = ["auth/token", "client/config", "client/dynamic_config", "telemetry"]
    return {
        **{("GET", f"{API}/{name}"): None for name in [*hosted, "auth/apikey/me", "get_server_capabilities", "stats"]},
        ("GET", "/metrics"): None,
        ("GET", f"{API}/dashboard/models"): None,
        **{("POST", f"{API}/{name}"): None for name in bare},
        ("POST", f"{API}/create_session"): {"tags": ["a"], "user_metadata": {"a": 1}, "display_name": "a"},
        ("POST", f"{API}/external_weights_upload_start"): {"base_model": base_model, "lora_config": LORA},
    }
