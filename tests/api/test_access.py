"""Every route with no key, with another user's, and with the owner's."""

import httpx
import pytest
import tinker

from tests.api import routes
from tests.api.helpers import Http, new_trainer, train
from tinsmith.api.call import LOGIN
from tinsmith.api.dashboard.routes import FILES
from tinsmith.api.keys import digest
from tinsmith.api.routes.transfers import DOWNLOAD, UPLOAD
from tinsmith.api.signing import sign, verify
from tinsmith.launch import connect

OPEN = {("GET", path) for path in ("/api/v1/healthz", *FILES)}
SIGNED = {("GET", "/api/v1/files/{token}"), ("PUT", "/api/v1/files/{token}")}
REVOKE = ("DELETE", "/api/v1/auth/apikey/me")


@pytest.fixture(scope="module")
def alice(guarded):
    with Http(guarded, guarded.alice) as http:
        yield http


@pytest.fixture(scope="module")
def bob(guarded):
    with Http(guarded, guarded.bob) as http:
        yield http


@pytest.fixture
def things(alice):
    return routes.make_things(alice)


def send(http, things, requests):
    return {
        (method, route): http.request(method, routes.url_of(http, route, things), json=body)
        for (method, route), body in requests.items()
    }


def test_these_tests_know_every_route(things):
    known = routes.on_things(things) | routes.destructive(things) | routes.listings() | routes.impersonal("")
    assert routes.every_route() == {*known, *OPEN, *SIGNED, REVOKE}


@pytest.mark.parametrize(
    "key", [None, "tml-wrong", sign(b"another secret", LOGIN, 60, key="")], ids=["none", "wrong", "forged"]
)
def test_without_a_valid_key_only_health_and_static_files_answer(guarded, things, key):
    with Http(guarded, key) as http:
        for route, response in send(http, things, dict.fromkeys(routes.every_route())).items():
            assert response.status_code == (200 if route in OPEN else 401), route


def test_another_user_finds_nothing_where_the_owner_succeeds(alice, bob, things):
    requests = routes.on_things(things) | routes.destructive(things)
    for route, response in send(bob, things, requests).items():
        assert response.status_code == 404, route
    for route, response in send(alice, things, requests).items():
        unfinished_upload = route[1].endswith("upload_finish")
        assert response.status_code == (400 if unfinished_upload else 200), (route, response.text)


def test_another_user_cannot_load_a_private_checkpoint_into_their_own(bob, things):
    session, model = bob.new_model()
    new = {"session_id": session, "model_seq_id": 1, "sampling_session_seq_id": 0}
    assert bob.post("load_weights", json=new | {"path": things.path}).status_code == 404
    assert bob.post("create_sampling_session", json=new | {"model_path": things.path}).status_code == 404
    assert "does not exist" in bob.wait(bob.call("load_weights", model_id=model, path=things.path)).json()["error"]


def test_listings_show_only_the_callers_things(alice, bob, things):
    alice.wait(alice.call("save_weights_for_sampler", model_id=things.model, path="listed"))
    for http, visible in ((alice, True), (bob, False)):
        for route, response in send(http, things, routes.listings()).items():
            assert (things.session in response.raise_for_status().text) == visible, route
    for route, response in send(bob, things, routes.impersonal(things.base_model)).items():
        assert response.status_code == 200 or "hosted service" in response.text, route
        assert "alice" not in response.text


def test_publishing_shares_reading_and_nothing_else(alice, bob, things):
    send(alice, things, {("POST", f"{routes.CHECKPOINT}/publish"): None})
    managing = {route: body for route, body in routes.on_things(things).items() if routes.CHECKPOINT in route[1]}
    for (method, route), response in send(bob, things, managing | {("DELETE", routes.CHECKPOINT): None}).items():
        assert response.status_code == (200 if method == "GET" else 404), route
    link = bob.get(routes.url_of(bob, f"{routes.CHECKPOINT}/archive", things)).json()["url"]
    assert httpx.get(link).status_code == 200
    send(alice, things, {("DELETE", f"{routes.CHECKPOINT}/publish"): None})
    assert httpx.get(link).status_code == 404


def test_links_need_no_key_but_cannot_be_altered_reused_or_kept(guarded, alice, things):
    listing = alice.get(routes.url_of(alice, f"{routes.CHECKPOINT}/external_weights_urls", things)).json()
    folder, _, token = listing["urls"]["adapter_config.json"].rpartition("/")
    secret = bytes.fromhex((guarded.state_dir / "secret").read_text())
    claims = verify(secret, DOWNLOAD, token)
    assert claims["exp"] - claims["iat"] in (3599, 3600)
    renewed, expired = (sign(secret, DOWNLOAD, seconds, **claims) for seconds in (60, -1))
    altered = sign(b"", DOWNLOAD, 60, **claims | {"file": "other"}).rpartition(".")[0] + "." + token.rpartition(".")[2]
    with Http(guarded) as anyone:
        statuses = [anyone.get(f"{folder}/{one}").status_code for one in (token, renewed, expired, altered)]
        assert statuses == [200, 200, 401, 401]
        assert UPLOAD in anyone.put(f"{folder}/{token}", content=b"{}").json()["detail"]
        assert anyone.get("sessions", headers={"X-API-Key": token}).status_code == 401
        assert anyone.put(things.upload["urls_v2"]["adapter_config.json"]["url"], content=b"{}").status_code == 200


def test_a_revoked_key_and_its_tokens_stop_at_once_and_the_users_other_key_goes_on(guarded):
    key = guarded.keys.create("alice", "laptop")
    assert key not in guarded.keys.path.read_text() and digest(key) in guarded.keys.path.read_text()
    trainer = new_trainer(connect(guarded.url, key), guarded)
    train(trainer)
    with Http(guarded, key) as revoked, Http(guarded, guarded.alice) as other:
        revoked.delete("auth/apikey/me").raise_for_status()
        assert revoked.get("sessions").status_code == 401
        assert other.get(f"training_runs/{trainer.model_id}").status_code == 200
    with pytest.raises(tinker.AuthenticationError, match="revoked"):
        train(trainer)


def test_without_keys_other_web_sites_are_refused(server):
    with Http(server) as http:
        assert http.post("create_session", json={}, headers={"Origin": "https://example.org"}).status_code == 401
        assert http.post("create_session", json={}, headers={"Origin": server.url}).status_code == 200


def test_without_keys_a_name_that_another_site_points_at_loopback_is_refused(server):
    with Http(server) as http:
        for host, status in {"rebound.example:8000": 401, "localhost:9000": 200, "[::1]:8000": 200}.items():
            assert http.get("checkpoints", headers={"Host": host}).status_code == status, host
