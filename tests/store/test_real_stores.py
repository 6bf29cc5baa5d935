"""The whole server on PostgreSQL and S3."""

import httpx
import pytest
import s3fs
import safetensors.numpy
import tinker

from tests.api.helpers import close, logprobs, train, trained
from tests.support.models import tiny_model
from tinsmith.launch import LocalServer, connect

pytestmark = pytest.mark.slow


def test_checkpoints_outlast_the_state_folder(postgres_url, s3_endpoint):
    env = dict(
        FSSPEC_S3_ENDPOINT_URL=s3_endpoint,
        AWS_ENDPOINT_URL=s3_endpoint,
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    bucket = s3fs.S3FileSystem(endpoint_url=s3_endpoint, key="test", secret="test", use_listings_cache=False)
    httpx.put(f"{s3_endpoint}/bucket", trust_env=False).raise_for_status()
    arguments = str(tiny_model("qwen3")), "--database-url", postgres_url, "--checkpoints-base", "s3://bucket/saved"

    with LocalServer(*arguments, env=env) as server:
        trainer = trained(connect(server.url), server)
        trainer.save_state("a").result()
        state = trainer.save_state("a", overwrite=True, ttl_seconds=3600).result().path
        for_sampler = trainer.save_weights_for_sampler("a").result().path
        external = trainer.save_weights_external("a").result().path
        saved = logprobs(trainer)
        train(trainer)
        a_step_later = logprobs(trainer)
        assert not (server.state_dir / "checkpoints").exists() and not (server.state_dir / "tinsmith.db").exists()

    with LocalServer(*arguments, env=env) as server:
        service = connect(server.url)
        resumed = service.create_training_client_from_state_with_optimizer(state).result()
        train(resumed)
        close(logprobs(resumed), a_step_later)
        close(logprobs(service.create_sampling_client(for_sampler).result()), saved)

        rest = tinker.RestClient(base_url=server.url)
        url = rest.get_external_weights_urls(external).result().urls["adapter_model.safetensors"]
        assert safetensors.numpy.load(httpx.get(url, trust_env=False).content)
        listed = rest.list_user_checkpoints().result().checkpoints
        assert [one.tinker_path for one in listed] == [external, for_sampler, state]
        assert [one.expires_at is not None for one in listed] == [False, False, True]
        assert rest.list_training_runs().result().cursor.total_count == 2
        assert len(bucket.ls("bucket/saved")) == 3
        for one in listed:
            rest.delete_checkpoint_from_tinker_path(one.tinker_path).result()
        assert bucket.find("bucket") == []
