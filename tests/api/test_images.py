"""Images through the official SDK and OpenAI's client."""

import base64
import shutil

import numpy as np
import openai
import psutil
import pytest
import tinker
from tinker import types

from tests.api.helpers import BIG_STEP, close, datum, logprobs, new_trainer, train
from tests.support.images import END, IMAGE, START, VisionReference, join, picture
from tests.support.models import tiny_model
from tinsmith.launch import LocalServer, connect

pytestmark = pytest.mark.slow
WIDE, TALL = picture(96, 64), picture(60, 150, format="JPEG")
PARTS = [[3, 5, START], WIDE, [END, 6, START], TALL, [END, 7, 0, 4]]
TEMPLATE = (
    "{% for message in messages %}t3 {% if message.content is string %}{{ message.content }} {% else %}"
    "{% for part in message.content %}{{ 't505 t507 t506' if part.type == 'image' else part.text }} {% endfor %}"
    "{% endif %}t0 {% endfor %}t4"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = shutil.copytree(tiny_model("qwen3.5"), tmp_path_factory.mktemp("images") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with LocalServer(str(folder)) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def reference():
    return VisionReference(tiny_model("qwen3.5"))


def image_chunk(file, tokens):
    return types.ImageChunk(data=file, format="jpeg" if file == TALL else "png", expected_tokens=tokens)


def model_input(wide=WIDE, wide_tokens=6):
    before, _, between, _, after = PARTS
    texts = [types.EncodedTextChunk(tokens=tokens) for tokens in (before, between, after)]
    return types.ModelInput(
        chunks=[texts[0], image_chunk(wide, wide_tokens), texts[1], image_chunk(TALL, 10), texts[2]]
    )


def image_datum(**changes):
    given = model_input(**changes)
    targets = np.resize(np.append(join(*PARTS)[0][1:], 9), given.length).astype(np.int64)
    return types.Datum(given, {"target_tokens": targets, "weights": (targets != IMAGE).astype(np.float32)})


def image_logprobs(trainer):
    return trainer.forward([datum(), image_datum()], "cross_entropy").result().loss_fn_outputs[1]["logprobs"].to_numpy()


def chat(server, *content, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="tml-local", max_retries=0)
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    messages = [{"role": "user", "content": parts}]
    return client.chat.completions.create(model=server.base_model, messages=messages, max_tokens=5, **options)


def image_part(file, **fields):
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def test_text_loads_neither_the_tower_nor_pillow_and_then_images_match_the_reference(server, service, reference):
    def has_pillow():
        processes = [psutil.Process(server.process.pid)]
        processes += processes[0].children(recursive=True)
        return any("_imaging" in mapped.path for process in processes for mapped in process.memory_maps())

    trainer = new_trainer(service, server)
    sampler = service.create_sampling_client(base_model=server.base_model).result()
    close(logprobs(trainer), logprobs(sampler))
    assert not has_pillow() and "vision tower" not in server.log.read_text()

    tokens, images = join(*PARTS)
    close(image_logprobs(trainer), reference.scores([*tokens, 9], images))
    close(sampler.compute_logprobs(model_input(wide_tokens=None)).result()[1:], reference.scores(tokens, images))
    [reply] = sampler.sample(model_input(), 1, types.SamplingParams(max_tokens=5, seed=1)).result().sequences
    close(reply.logprobs, reference.scores([*tokens, *reply.tokens], images)[len(tokens) - 1 :])
    assert has_pillow()


def test_a_bad_picture_fails_its_request_alone_and_adds_no_gradient(server, service):
    troubled, calm = new_trainer(service, server), new_trainer(service, server)
    sampler = service.create_sampling_client(base_model=server.base_model).result()
    faults = {"cannot be decoded": dict(wide=WIDE[:-3000]), "makes 6 .* expected_tokens 5": dict(wide_tokens=5)}
    for fault, changes in faults.items():
        message = f"holds an image at position 3 that {fault}"
        with pytest.raises(tinker.RequestFailedError, match=f"Datum 1: model_input {message}"):
            troubled.forward_backward([image_datum(), image_datum(**changes)], "cross_entropy").result()
        with pytest.raises(tinker.RequestFailedError, match=f"The prompt {message}"):
            sampler.sample(model_input(**changes), 1, types.SamplingParams(max_tokens=1)).result()
    train(troubled)
    train(calm)
    np.testing.assert_array_equal(logprobs(troubled), logprobs(calm))


def test_a_chat_with_data_urls_matches_the_reference(server, reference):
    reply = chat(server, "t5", image_part(WIDE), "t6", image_part(TALL, detail="high"), "t7", logprobs=True, seed=1)
    tokens, images = join(*PARTS)
    entries = reply.choices[0].logprobs.content
    sampled = [int(entry.token.strip()[1:]) for entry in entries]
    assert reply.usage.prompt_tokens == len(tokens) and len(sampled) == 5
    close([entry.logprob for entry in entries], reference.scores([*tokens, *sampled], images)[len(tokens) - 1 :])


def test_a_chat_with_a_bad_image_is_refused_by_name(server):
    faults = {
        "fetches nothing": [image_part(WIDE, url=f"{server.url}/cat.png")],
        "cannot be decoded": [image_part(WIDE[:-3000])],
        "detail": [image_part(WIDE, detail="low")],
        "2 image tokens for 1 images": ["t507", image_part(WIDE)],
        "must be an object of the type": [{"type": "input_audio", "input_audio": {}}],
        r"content\[0\].image_url must be an object": [{"type": "image_url", "image_url": "cat.png"}],
    }
    for message, content in faults.items():
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, *content)
    with pytest.raises(openai.BadRequestError, match="cannot go on from a message that holds an image"):
        chat(server, image_part(WIDE), "t5", extra_body={"continue_final_message": True})


@pytest.mark.long
def test_a_kill_loses_no_gradient_of_an_image(server):
    service = connect(server.url)
    killed, unbroken = new_trainer(service, server), new_trainer(service, server)
    before = image_logprobs(killed)
    killed.forward_backward([image_datum()], "cross_entropy").result()
    server.process.kill()
    server.process.communicate()
    server.start()
    unbroken.forward_backward([image_datum()], "cross_entropy").result()
    for trainer in (killed, unbroken):
        trainer.optim_step(BIG_STEP).result()
    np.testing.assert_array_equal(image_logprobs(killed), image_logprobs(unbroken))
    assert np.abs(image_logprobs(killed) - before).max() > 0.01
