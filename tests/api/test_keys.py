"""The file of keys, as people keep and edit it."""

import json
import os
import stat

import pytest

from tinsmith.api.keys import KeyFile, digest
from tinsmith.errors import UserError


@pytest.fixture
def keys(tmp_path):
    return KeyFile(tmp_path / "keys.json")


def test_revoking_through_a_link_reaches_the_file_and_keeps_its_permissions(keys, tmp_path):
    secret = keys.create("ada")
    keys.path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(keys.path)
    KeyFile(link).revoke(1)
    assert keys.find(digest(secret)) is None
    assert stat.S_IMODE(keys.path.stat().st_mode) == 0o640


def test_a_revocation_is_on_the_disk_before_it_is_reported(keys, monkeypatch):
    keys.create("ada")
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, keys.read()[0].revoked)))
    keys.revoke(1)
    assert synced == [(keys.path.stat().st_ino, False), (keys.path.parent.stat().st_ino, True)]


def test_the_first_key_may_go_into_an_empty_file(keys):
    keys.path.touch()
    assert keys.find(digest(keys.create("ada")))


def test_a_byte_order_mark_is_passed_over(keys):
    secret = keys.create("ada")
    keys.path.write_text(keys.path.read_text(), encoding="utf-8-sig")
    assert keys.find(digest(secret)).user == "ada"


@pytest.mark.parametrize("change", [{"id": "1"}, {"user": None}, {"note": None}, {"revoked": "no"}])
def test_a_value_of_the_wrong_type_is_named(keys, change):
    keys.create("ada")
    content = json.loads(keys.path.read_text())
    content["keys"][0] |= change
    keys.path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"the {next(iter(change))} of a key"):
        keys.read()


def test_a_file_that_breaks_under_a_running_server_is_logged_once(keys, caplog):
    secret, intact = keys.create("ada"), keys.path.read_text()
    keys.path.write_text(intact[:-1])
    for _ in range(2):
        with pytest.raises(UserError):
            keys.find(digest(secret))
    assert [str(keys.path) in message for message in caplog.messages] == [True]
    keys.path.write_text(intact)
    assert keys.find(digest(secret))
