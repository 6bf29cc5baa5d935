"""What the clients of the frozen state folder do: `before` the server is killed, and `after` it has started again.

The release ran both halves without a kill to give the expected results. Changing either needs new fixtures.
"""

import json
import re

from tests.released.client import TOKENS, Client, Model, checkpoint_route
from tests.released.fixtures import KEYS, MODEL

RANK = 2
SNAPSHOT_AFTER = 10
"""The count of requests after which the release was made to write a model's recovery checkpoint."""
CENTURY = 100 * 365 * 24 * 3600
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
CHANGING = {"time", "last_request_time", "created_at", "size_bytes", "checkpoint_storage_bytes"}


def before(server, stop_worker):
    """Returns what the clients remember: the ids of their sessions, models, samplers, checkpoints and futures."""
    alice = Client(server, KEYS["alice"])
    session = alice.new_session(display_name="killed", user_metadata={"team": "a"}, project_id="first")
    finished = {}
    paths = {}

    def wait(name, future):
        finished[name] = future
        return alice.result(future)

    def save(name, model, route, **options):
        paths[name] = wait(f"save {name}", model.submit(route, path=name, **options))["path"]

    def publish(name, model, number, **options):
        future = model.submit("save_weights_for_sampler", sampling_session_seq_id=number, **options)
        return wait(f"publish {name}", future)["sampling_session_id"]

    lora = alice.new_model(session, 0, rank=RANK, seed=1)
    wait("create", f"{lora.id}:0")
    for _ in range(2):
        wait("backward", lora.backward())
        wait("step", lora.step())
    save("lora", lora, "save_weights", user_metadata={"note": "two steps"})
    save("lora-sampler", lora, "save_weights_for_sampler", ttl_seconds=CENTURY)
    save("lora-export", lora, "save_weights_external")
    samplers = {"unnamed": publish("unnamed", lora, 0)}
    wait("gradients in the recovery checkpoint", lora.backward("ppo"))
    assert lora.seq_id + 1 == SNAPSHOT_AFTER
    recorded_sample = alice.sample(samplers["unnamed"], 0, record_stability_info=True)
    wait("stable_reinforce", lora.reinforce(recorded_sample))
    wait("replayed step", lora.step())
    samplers["inflight"] = publish("inflight", lora, 1, kind="inflight")
    wait("replayed backward", lora.backward())
    wait("failure", lora.submit("optim_step"))

    full = alice.new_model(session, 1, rank=0, seed=2)
    full.train_and_score()
    save("full", full, "save_weights")
    save("full-sampler", full, "save_weights_for_sampler")
    save("full-export", full, "save_weights_external")
    samplers["unnamed full"] = publish("full", full, 2)

    critic = alice.new_model(session, 2, "value", rank=RANK, seed=3, train_mlp=False)
    critic.train_and_score("value")
    critic.train_and_score("value")
    save("value", critic, "save_weights")
    wait("unload", alice.post("unload_model", model_id=critic.id)["request_id"])

    resumed = alice.resume(session, 3, paths["lora"], optimizer=True)
    wait("load", f"{resumed.id}:0")
    resumed.train_and_score()

    adapter = alice.download(paths["lora-export"])
    uploads = [
        alice.post("external_weights_upload_start", base_model=MODEL, lora_config={"rank": RANK}) for _ in range(2)
    ]
    for name, link in uploads[0]["urls_v2"].items():
        alice.put_file(link["url"], adapter[name])
    paths["uploaded"] = alice.post("external_weights_upload_finish", upload_id=uploads[0]["upload_id"])["tinker_path"]
    alice.put_file(uploads[1]["urls_v2"]["adapter_config.json"]["url"], adapter["adapter_config.json"])
    paths["copy"] = alice.post("copy_weights", source_path=paths["lora"])["tinker_path"]
    alice.post(f"{checkpoint_route(paths['lora-sampler'])}/publish")

    samplers["base"] = alice.new_sampler(session, 3)
    samplers["named"] = alice.new_sampler(session, 4, paths["lora-sampler"])
    samplers["uploaded"] = alice.new_sampler(session, 5, paths["uploaded"])
    alice.post("join_sampling_session", sampling_session_id=samplers["named"])
    for sampler in samplers.values():
        alice.result(alice.sample(sampler, 1))
    targets = {"data": [1, 2] * (len(TOKENS) - 1), "dtype": "int64", "shape": [len(TOKENS) - 1, 2]}
    scoring = {"topk_prompt_logprobs": 3, "prompt_alt_tokens_k": 2, "target_prompt_logprobs": targets}
    scored_sample = alice.sample(samplers["unnamed"], 2, record_stability_info=True, **scoring)
    alice.result(alice.sample(samplers["unnamed"], 3))

    bob = Client(server, KEYS["bob"])
    ended = bob.new_session(display_name="ended")
    bob.post(f"sessions/{ended}/finish", reason={"type": "errored"}, detail="on purpose")

    stop_worker()
    pending = {
        "backward": lora.backward("ppo"),
        "step": lora.step(),
        "forward": lora.forward(),
        "save": lora.submit("save_weights", path="pending", user_metadata={"note": "late"}),
        "publish": lora.submit("save_weights_for_sampler", sampling_session_seq_id=6, kind="inflight"),
        "full backward": full.backward(),
        "full step": full.step(),
        "load": resumed.submit("load_weights", path=paths["uploaded"], optimizer=False),
        "forward after load": resumed.forward(),
        "unload": alice.post("unload_model", model_id=resumed.id)["request_id"],
    }
    new = alice.new_model(session, 4, rank=RANK, seed=4, train_unembed=False)
    pending["create"] = f"{new.id}:0"
    samplers["pending"] = f"{session}:sample:6"
    for name in ("base", "named", "unnamed", "unnamed full", "pending"):
        pending[f"sample {name}"] = alice.sample(samplers[name], 4, topk_sample_logprobs=2, **scoring)
    pending["recorded sample"] = scored_sample
    pending["invalid sample"] = alice.sample(samplers["base"], 5, num_samples=0)
    pending["cancelled sample"] = alice.sample(samplers["base"], 6)
    alice.post("cancel_future", request_id=pending["cancelled sample"])
    return {
        "session": session,
        "ended": ended,
        "models": {name: [model.id, model.seq_id] for name, model in dict(lora=lora, full=full, new=new).items()},
        "samplers": samplers,
        "paths": paths,
        "upload": uploads[1],
        "finished": finished,
        "pending": pending,
    }


def after(server, ids):
    """Returns all that the clients are told, by topic."""
    alice = Client(server, KEYS["alice"])
    bob = Client(server, KEYS["bob"])
    results = {
        "finished futures": {name: alice.result(future) for name, future in ids["finished"].items()},
        "pending futures": {name: alice.result(future) for name, future in ids["pending"].items()},
        "listings": _listings(alice, bob, ids),
        "samplers": _samplers(alice, ids),
        "training": _training(alice, ids),
        "histories": {name: alice.get(f"training_runs/{run}/history") for name, (run, _) in ids["models"].items()},
        "checkpoints": _checkpoints(alice, bob, ids),
        "open upload": _upload(alice, ids),
    }
    return comparable(results)


def comparable(results):
    """Without the random ids and the times."""
    return json.loads(re.sub(UUID, "ID", json.dumps(results)), object_hook=_without_times)


def _without_times(fields):
    if fields.get("expires_at"):
        fields["expires_at"] = "some day"
    return {key: value for key, value in fields.items() if key not in CHANGING}


def _listings(alice, bob, ids):
    return {
        "runs": alice.get("training_runs"),
        "checkpoints": alice.get("checkpoints"),
        "runs of another user": bob.get("training_runs"),
        "session": _in_order(alice.get(f"sessions/{ids['session']}")),
        "ended session": bob.get(f"sessions/{ids['ended']}"),
    }


def _in_order(session):
    return session | {"sampler_ids": sorted(session["sampler_ids"])}


def _samplers(alice, ids):
    results = {name: alice.result(alice.sample(sampler, 10)) for name, sampler in ids["samplers"].items()}
    results["joined"] = alice.post("join_sampling_session", sampling_session_id=ids["samplers"]["named"])
    return results


def _training(alice, ids):
    models = {name: Model(alice, *place) for name, place in ids["models"].items()}
    reinforced = alice.result(models["lora"].reinforce(ids["pending"]["recorded sample"]))
    return {"stable_reinforce": reinforced} | {name: model.train_and_score() for name, model in models.items()}


def _checkpoints(alice, bob, ids):
    """A step after loading shows whether Adam's state came back too."""
    session = alice.new_session()
    paths = ids["paths"] | {"pending": alice.result(ids["pending"]["save"])["path"]}
    results = {}
    for name, path in paths.items():
        if name == "full-export":  # A whole Hugging Face model, which is only for download.
            results[name] = sorted(alice.download(path))
            continue
        loss = "value" if name == "value" else "cross_entropy"
        results[name] = alice.resume(session, len(results), path, optimizer=False).train_and_score(loss)
        if "/weights/" in path:
            model = alice.resume(session, len(results), path, optimizer=True)
            results[f"{name} with optimiser"] = model.train_and_score(loss)
    published = bob.new_sampler(bob.new_session(), 0, paths["lora-sampler"])
    results["published"] = bob.result(bob.sample(published, 0))
    return results


def _upload(alice, ids):
    name = "adapter_model.safetensors"
    alice.put_file(ids["upload"]["urls_v2"][name]["url"], alice.download(ids["paths"]["lora-export"])[name])
    path = alice.post("external_weights_upload_finish", upload_id=ids["upload"]["upload_id"])["tinker_path"]
    return alice.result(alice.sample(alice.new_sampler(alice.new_session(), 0, path), 0))
