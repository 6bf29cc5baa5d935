"""An adapter on experts leaves a real server and comes back, through the SDK."""

import peft
import pytest

from tests.api.helpers import close, logprobs, train, trained
from tests.api.test_upload_command import download, scores
from tests.support.models import tiny_model
from tests.support.reference import load_model
from tinsmith.launch import LocalServer, connect
from tinsmith.uploading import upload_adapter

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*is experimental")]


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gpt-oss"])
def test_a_download_has_the_trained_logprobs_in_peft_and_trains_on_when_uploaded(variant, tmp_path):
    with LocalServer(str(tiny_model(variant))) as server, connect(server.url) as service:
        trainer = trained(service, server)
        download(service, trainer, tmp_path)
        model = peft.PeftModel.from_pretrained(load_model(server.base_model), tmp_path)
        close(scores(model).detach(), logprobs(trainer))

        uploaded = upload_adapter(service.create_rest_client(), server.base_model, tmp_path)
        saved = trainer.save_state("weights").result().path
        from_upload, from_checkpoint = (
            service.create_training_client_from_state(path).result() for path in (uploaded, saved)
        )
        for each in (from_upload, from_checkpoint):
            train(each)
        close(logprobs(from_upload), logprobs(from_checkpoint))
        assert abs(logprobs(from_upload) - logprobs(trainer)).max() > 0.01
