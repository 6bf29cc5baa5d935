"""What the check does on a server, through the SDK. Each step gives numbers, to be held against another server's."""

from collections.abc import Sequence

import numpy as np
import tinker

from tinsmith.check.ranks import local_ranks
from tinsmith.launch import LocalServer, connect
from tinsmith.weights.random_model import TINY_VOCABULARY

LENGTHS = (150, 7, 70, 33, 2, 131, 64, 19)
"""Ragged, and on both sides of the kernels' tile sizes."""
SHARED_PROMPT = np.random.default_rng(1).integers(TINY_VOCABULARY, size=470).tolist()
"""With this before each text, the batch is too long for a CUDA graph, which would compute its datums apart."""
PROMPT_TOKENS = 75
REPLY_TOKENS = 24
RANK = 8
ADAM = tinker.AdamParams(learning_rate=2e-3, eps=1.0)
"""With a tiny `eps`, Adam would blow up the rounding error of each gradient that is nearly zero."""


class Scenario:
    """One adapter on one server, and a batch of random text. No call waits for longer than `timeout` seconds."""

    def __init__(self, server: LocalServer, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._service = connect(server.url)
        self.start_afresh()
        generator = np.random.default_rng(0)
        self._texts = [generator.integers(TINY_VOCABULARY, size=length + 1).tolist() for length in LENGTHS]

    def start_afresh(self) -> None:
        """Go on with a new adapter."""
        created = self._service.create_lora_training_client(self._server.base_model, rank=RANK, seed=0)
        self._trainer = created.result(self._timeout)

    def close(self) -> None:
        self._service.close("success")

    def score(self, texts: list[list[int]] | None = None, prompt: Sequence[int] = ()) -> np.ndarray:
        """The logprob of each token but the first, of these texts or of the batch. Each text follows the `prompt`."""
        result = self._trainer.forward(_datums(texts or self._texts, prompt), "cross_entropy").result(self._timeout)
        return np.concatenate([output["logprobs"].to_numpy()[len(prompt) :] for output in result.loss_fn_outputs])

    def train(self, steps: int, prompt: Sequence[int] = ()) -> np.ndarray:
        """By how much some steps on the batch change its logprobs."""
        before = self.score(prompt=prompt)
        for _ in range(steps):
            self._trainer.forward_backward(_datums(self._texts, prompt), "cross_entropy").result(self._timeout)
            self._trainer.optim_step(ADAM).result(self._timeout)
        return self.score(prompt=prompt) - before

    def sample(self) -> tuple[list[list[int]], np.ndarray]:
        """Some prompts with their replies, and the replies' logprobs as [replies, tokens]."""
        sampler = self._trainer.save_weights_and_get_sampling_client().result(self._timeout)
        prompt = self._texts[0][:PROMPT_TOKENS]
        params = tinker.SamplingParams(max_tokens=REPLY_TOKENS, seed=0, stop=[])
        replies = sampler.sample(tinker.ModelInput.from_ints(prompt), 3, params).result(self._timeout).sequences
        return [prompt + reply.tokens for reply in replies], np.array([reply.logprobs for reply in replies])

    def score_replies(self, texts: list[list[int]]) -> np.ndarray:
        """The trainer's logprobs of what `sample` gave."""
        return self.score(texts).reshape(len(texts), -1)[:, -REPLY_TOKENS:]

    def save_and_resume(self) -> None:
        """Go on with a new model that is loaded from a checkpoint of this one."""
        path = self._trainer.save_state("check").result(self._timeout).path
        self._trainer = self._service.create_training_client_from_state_with_optimizer(path).result(self._timeout)

    def kill_worker(self) -> None:
        local_ranks(self._server)[0].kill()


def _datums(texts: list[list[int]], prompt: Sequence[int]) -> list[tinker.Datum]:
    """Each text after the prompt, which has no weight."""
    datums = []
    for text in texts:
        tokens = [*prompt, *text]
        weights = np.ones(len(tokens) - 1, np.float32)
        weights[: len(prompt)] = 0
        inputs = {
            "target_tokens": tinker.TensorData.from_numpy(np.array(tokens[1:], np.int64)),
            "weights": tinker.TensorData.from_numpy(weights),
        }
        datums.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs))
    return datums
