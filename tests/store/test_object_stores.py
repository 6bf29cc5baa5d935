"""Checkpoints in S3, under credentials that may do no more than they need to."""

import json
import uuid

import boto3
import fsspec
import pytest
import s3fs

from tests.engine.conftest import anyio_backend, idle_rig  # noqa: F401
from tests.engine.rig import ME, eventually
from tinsmith.errors import UserError
from tinsmith.store.blobs import Blobs


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A client of the test's own. s3fs is given the same server."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": s3_endpoint, "key": "test", "secret": "test", "skip_instance_cache": True}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return boto3.client("s3", "us-east-1", endpoint_url=s3_endpoint, **keys)


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.create_bucket(Bucket=name)
    return name


def stored(s3, bucket):
    return [entry["Key"] for entry in s3.list_objects_v2(Bucket=bucket).get("Contents", [])]


def test_a_mistyped_bucket_is_refused_and_not_made(s3, tmp_path):
    with pytest.raises(UserError, match=r"--checkpoints-base.*bucket does not exist"):
        Blobs(tmp_path, "s3://mistyped/saved")
    assert "mistyped" not in [entry["Name"] for entry in s3.list_buckets()["Buckets"]]


def test_nothing_is_asked_of_s3_outside_the_prefix(s3, bucket, tmp_path, monkeypatch):
    """moto does not evaluate a policy's conditions on prefixes, so they are applied to the client's calls."""
    call_s3 = s3fs.S3FileSystem._call_s3
    outside = []

    async def limited(self, method, *arguments, **options):
        if not options.get("Key", options.get("Prefix", "")).startswith("team/saved/"):
            outside.append((method, options))
            raise PermissionError("Access Denied")
        return await call_s3(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", limited)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "file").write_text("content")
    blobs = Blobs(tmp_path, f"s3://{bucket}/team/saved")
    blobs.put("blob", tmp_path / "in")
    blobs.get("blob", tmp_path / "out")
    assert (tmp_path / "out" / "file").read_text() == "content"
    with blobs.open("blob", "file") as file:
        assert file.read() == b"content"
    blobs.remove("blob")
    assert (stored(s3, bucket), outside) == ([], [])


@pytest.mark.anyio
async def test_files_that_cannot_be_deleted_are_remembered_and_hold_up_no_others(idle_rig, s3, bucket, caplog):  # noqa: F811
    rig = idle_rig
    await rig.start(checkpoints_base=f"s3://{bucket}/saved")
    model = await rig.model()
    stuck = await rig.save(model, "stuck")
    (key,) = stored(s3, bucket)
    other = await rig.save(model, "other")
    denial = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:DeleteObject",
        "Resource": f"arn:aws:s3:::{bucket}/{key}",
    }
    s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [denial]}))
    for path in (stuck, other):
        await rig.engine.checkpoints.delete(ME, path)
    assert stored(s3, bucket) == [key]
    assert caplog.text.count("could not be deleted") == 1

    await rig.kill_server()
    s3.delete_bucket_policy(Bucket=bucket)
    await eventually(lambda: not stored(s3, bucket))
