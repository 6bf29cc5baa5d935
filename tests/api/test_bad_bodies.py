"""Whatever a body holds, the answer is quick and no server error, and limits are enforced."""

import copy
import json
from types import SimpleNamespace

import pytest
import zstandard
from fastapi.testclient import TestClient

from tests.api import routes
from tests.api.helpers import Http, new_trainer, train
from tinsmith.api.app import create_app
from tinsmith.engine.errors import BusyError
from tinsmith.protocol.wire import limits

PROTOBUF = {"Content-Type": "application/x-protobuf"}
ODD_VALUES = [
    None,
    True,
    -1,
    2**31,
    2**63 - 1,
    2**70,
    1e308,
    float("nan"),
    "",
    "\0",
    "\ud800",
    "../x%",
    [],
    [[]],
    {"": {}},
]
ODD_BYTES = [b"", b"null", b"[]", b"\xff\xfe", b"[" * 5000, b'{"model_id": 1' + b"0" * 5000 + b"}"]
KEEP_SHORT = {"timeout", "max_tokens", "sampling_params", "target"}
"""Without these, a valid request takes long."""


@pytest.fixture(scope="module")
def http(server):
    with Http(server) as client:
        yield client


def mutations(body, trail=()):
    """The body with each of its parts replaced in turn by each odd value."""
    part = body
    for step in trail:
        part = part[step]
    for key in part if isinstance(part, dict) else range(min(1, len(part))) if isinstance(part, list) else ():
        yield from mutations(body, (*trail, key))
        for value in [] if key in KEEP_SHORT else ODD_VALUES:
            changed = holder = copy.deepcopy(body)
            for step in trail:
                holder = holder[step]
            holder[key] = value
            yield changed


@pytest.mark.slow
def test_no_body_gives_a_server_error(http, server, service):
    things, sent = routes.make_things(http), 0
    requests = routes.on_things(things) | routes.listings() | routes.impersonal(things.base_model)
    for (method, route), body in (requests | routes.destructive(things)).items():
        url, acknowledged = routes.url_of(http, route, things), []
        if method == "GET":
            for value in ("-1", "x", "9" * 30, "\0"):
                assert http.get(url, params=dict.fromkeys(["limit", "project_id"], value)).status_code < 500, route
            for odd in ("%00", "%ff", "x" * 5000):
                assert http.get(str(url).replace(things.session, odd)).status_code < 500, route
        elif body and not route.startswith("/oai"):
            for content in [*ODD_BYTES, *mutations(body)]:
                sent += 1
                if route.endswith("asample") and isinstance(content, dict) and content["seq_id"] == 0:
                    content["seq_id"] = sent
                content = content if isinstance(content, bytes) else json.dumps(content)
                response = http.request(method, url, content=content)
                assert response.status_code < 500, (route, content[:2000])
                acknowledged += [response.json()] if response.text.startswith('{"request_id"') else []
        for acknowledgement in acknowledged:
            assert b'"category":"server"' not in http.wait(acknowledgement).content, route
    assert sent > 1000
    assert "Traceback" not in server.log.read_text()
    train(new_trainer(service, server))


def test_bodies_are_limited_as_declared_as_streamed_and_as_inflated(http):
    def endless():
        yield from [b" " * 2**16] * (limits.SMALL_BYTES // 2**16 + 1)

    assert http.post("create_session", content=b" " * (limits.SMALL_BYTES + 1)).status_code == 413
    assert http.post("create_session", content=endless()).status_code == 413
    for declared in (True, False):
        bomb = zstandard.ZstdCompressor(write_content_size=declared).compress(bytes(limits.BODY_BYTES + 1))
        response = http.post("forward_backward", content=bomb, headers=PROTOBUF | {"Content-Encoding": "zstd"})
        assert response.status_code == (413 if declared else 400)
        assert (f"{limits.BODY_BYTES:,} bytes" if declared else "declare") in response.json()["detail"]


def test_what_cannot_be_decoded_is_refused_outright(http):
    for headers, message in [({}, "not a protobuf"), ({"Content-Encoding": "gzip"}, "gzip is not supported")]:
        response = http.post("forward_backward", content=b"\xff\xff", headers=PROTOBUF | headers)
        assert (response.status_code, message in response.text) == (400, True)
    assert "no route POST" in http.post("create_custom_loss").json()["detail"]


def test_a_full_queue_gets_the_status_that_the_sdk_waits_on():
    async def busy(*_, **__):
        raise BusyError("Too many sample requests are waiting.")

    sampling = SimpleNamespace(max_tokens=8, submit=busy)
    bases = SimpleNamespace(several=False, first=SimpleNamespace(arch=None, sampling=sampling))
    with TestClient(create_app(SimpleNamespace(bases=bases))) as client:
        assert client.post("/api/v1/asample", json={"sampling_session_id": "s", "seq_id": 0}).status_code == 429
