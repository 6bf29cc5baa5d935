"""Pictures, and what transformers' whole Qwen3.5 makes of them."""

import copy
import functools
import io

import numpy as np
import PIL.Image
import torch
import transformers

from tests.support.models import VISION_TOKENS, tiny_model
from tests.support.reference import Reference, log_softmax
from tests.support.reference_losses import total_loss
from tinsmith.families import read_description
from tinsmith.protocol.wire.images import ImageReader, SentImage

START, END, IMAGE = (VISION_TOKENS[f"{name}_token_id"] for name in ("vision_start", "vision_end", "image"))


def picture(width, height, seed=0, format="PNG", mode="RGB"):
    """A file of noise. The tiny model has a token for each 32 x 32 pixels."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 4), dtype=np.uint8)
    PIL.Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format)
    return file.getvalue()


def words(count, seed=0):
    return np.random.default_rng(seed).integers(1, START, count).tolist()


def join(*parts):
    """The tokens and images of lists of tokens and of files."""
    chunks = [SentImage(part) if isinstance(part, bytes) else np.array(part, np.int32) for part in parts]
    return ImageReader(read_description(tiny_model("qwen3.5"))).join(chunks)


@functools.cache
def _pretrained(folder):
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return whole.requires_grad_(False), transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)


class VisionReference(Reference):
    """`Qwen3_5ForConditionalGeneration` with a frozen tower. Of each `Image` it reads only the file."""

    def __init__(self, folder, spec=None, weights=None):
        super().__init__(folder, spec, weights)
        whole, self.processor = _pretrained(str(folder))
        self.whole = copy.deepcopy(whole)
        self.whole.model.language_model = self.model.model
        self.whole.lm_head = self.model.lm_head

    def logits(self, tokens, images):
        tokens = torch.tensor(np.asarray(tokens)[None], dtype=torch.long)
        inputs = {}
        if images:
            pictures = [PIL.Image.open(io.BytesIO(image.content.tobytes())) for image in images]
            inputs = dict(self.processor(pictures, return_tensors="pt"), mm_token_type_ids=(tokens == IMAGE).int())
        return self.whole(tokens, use_cache=False, **inputs).logits[0]

    def run(self, examples, backward=False):
        with torch.set_grad_enabled(backward):
            logits = []
            for start, stop in zip(examples.offsets, examples.offsets[1:], strict=False):
                own = [image for image in examples.images if start <= image.start < stop]
                logits.append(self.logits(examples.tokens[start:stop], own))
            scores = log_softmax(torch.cat(logits)).gather(1, torch.tensor(examples.targets, dtype=torch.long))
            if backward:
                total_loss(examples, scores).backward()
        return scores.detach().numpy()

    @torch.no_grad()
    def scores(self, tokens, images):
        """The logprob of each token after the first."""
        logprobs = log_softmax(self.logits(tokens[:-1], images)).numpy()
        return logprobs[np.arange(len(logprobs)), np.asarray(tokens[1:])]

    def check(self, job, result):
        assert len(result.completions) == job.num_samples
        for completion in result.completions:
            expected = self.scores(np.concatenate([job.prompt, completion.tokens]), job.images)
            np.testing.assert_allclose(completion.logprobs, expected[len(job.prompt) - 1 :], rtol=0, atol=1e-4)
        if job.scoring:
            in_prompt = expected[job.scoring.first - 1 : len(job.prompt) - 1]
            np.testing.assert_allclose(result.prompt.logprobs, in_prompt, rtol=0, atol=1e-4)
