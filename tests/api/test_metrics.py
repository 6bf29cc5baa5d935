from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from tinker import types

from tests.api.helpers import PROMPT, Http, new_trainer, text, train
from tinsmith.launch import connect

MANUAL = Path(__file__).parents[2] / "docs/monitoring.md"


def scrape(server):
    with Http(server) as http:
        response = http.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {server.bob}"})
    return list(text_string_to_metric_families(response.raise_for_status().text))


def total(families, name, **labels):
    samples = [sample for family in families for sample in family.samples if sample.name == f"tinsmith_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_counters_follow_the_work_and_every_metric_is_in_the_manual(guarded):
    service = connect(guarded.url, guarded.alice)
    trainer = new_trainer(service, guarded)
    sampler = service.create_sampling_client(base_model=guarded.base_model).result()
    before = scrape(guarded)
    train(trainer)
    sampled = sampler.sample(text(), 2, types.SamplingParams(max_tokens=3)).result()
    after = scrape(guarded)

    def rise(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert rise("training_tokens_total") == len(PROMPT) - 1
    assert rise("sampled_tokens_total") == sum(len(sequence.tokens) for sequence in sampled.sequences)
    assert rise("http_requests_total", method="POST", route="/api/v1/optim_step", status="200") == 1
    assert rise("http_request_seconds_count", route="/api/v1/optim_step") == 1
    assert rise("http_request_seconds_sum", route="/api/v1/optim_step") > 0
    assert total(after, "ready") == 1 and total(after, "host_memory_bytes") > 1e8
    for family in after:
        name = family.name.removeprefix("tinsmith_") + ("_total" if family.type == "counter" else "")
        assert f"`{name}`" in MANUAL.read_text()


def test_nothing_that_a_client_sends_becomes_a_label(guarded):
    before = scrape(guarded)
    with Http(guarded, guarded.alice) as http:
        answers = [http.get("training_runs/invented"), http.get("invented"), http.request("PURGE", "healthz")]
    assert [answer.status_code for answer in answers] == [404, 404, 405]
    after = scrape(guarded)
    for route, count in (("/api/v1/training_runs/{run_id}", 1), ("other", 2)):
        rise = total(after, "http_requests_total", route=route) - total(before, "http_requests_total", route=route)
        assert rise == count
    assert not any(word in str(after) for word in ("invented", "PURGE", "alice"))
