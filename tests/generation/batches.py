"""Random traffic for a scheduler, and what each of its requests gives alone."""

import random

import torch

from kimi_hf.generation.scheduler import Request, Scheduler
from kimi_hf.generation.token_choice import Sampler, derived_seed

SAMPLERS = [Sampler(), Sampler(), Sampler(1.0), Sampler(0.7, 20, 0.9), Sampler(1.2, min_p=0.05)]


class Watched(Request):
    ended = False
    error = None

    def adjust(self, scores):
        return scores.index_fill(
            1, torch.arange(256, scores.shape[1], device=scores.device), -torch.inf
        )  # placeholders

    def on_end(self, error):
        assert not self.ended
        self.ended, self.error = True, error


def with_picture(model, ids, draw):
    """The placeholders of one picture of 4 x 4 patches go somewhere among the ids."""
    at, size = draw.randrange(len(ids)), model.config.vision_config.patch_size
    pixels = torch.randn(16, 3, size, size, generator=torch.Generator().manual_seed(draw.randrange(2)))
    ids = [*ids[:at], *[model.config.image_token_id] * 4, *ids[at:]]
    return {"input_ids": torch.tensor([ids]), "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}


def random_requests(model, draw, count, pictures, longest=150, most_new=9):
    """Some repeat an earlier prompt, and some go on from a part of one."""
    texts = []
    for _ in range(count):
        own = [draw.randrange(256) for _ in range(draw.choice([1, 2, 7, 40, longest]))]
        earlier = draw.choice(texts) if texts else own
        texts.append(ids := draw.choice([own, own, earlier, earlier[: draw.randint(0, len(earlier))] + own[:9]]))
        inputs = (
            with_picture(model, ids, draw) if pictures and draw.random() < 0.3 else {"input_ids": torch.tensor([ids])}
        )
        options = {"sampler": draw.choice(SAMPLERS), "seed": draw.randrange(99), "kept": draw.random() < 0.6}
        yield Watched(inputs, draw.randint(1, most_new), ends={draw.randrange(256)}, **options)


def run_all(scheduler, *requests):
    for request in requests:
        scheduler.submit(request)
    while scheduler.busy:
        scheduler.turn()
    assert [request.error for request in requests] == [None] * len(requests)
    return requests


def run_traffic(scheduler, requests, draw):
    """They come at random turns, and some are cancelled at random turns."""
    coming, submitted = list(requests), []
    while coming or scheduler.busy:
        for _ in range(min(len(coming), draw.choice([0, 0, 1, 3]))):
            scheduler.submit(request := coming.pop(0))
            submitted.append(request)
        if draw.random() < 0.08 and (going := [x for x in submitted if not x.ended]):
            draw.choice(going).cancelled = True
        scheduler.turn()
    assert all(request.ended for request in requests)
    for request in requests:
        if request.error:
            raise request.error


@torch.no_grad()
def alone(model, request):
    """Through `generate`, with the request's own noise."""

    def drawn(ids, scores):
        return request.sampler.perturbed(request.adjust(scores), [derived_seed(request.seed, ids.shape[1])])

    inputs = {name: x.to(model.device) for name, x in request.inputs.items()}
    options = {"eos_token_id": list(request.ends), "pad_token_id": 0, "logits_processor": [drawn], "capture": False}
    out = model.generate(
        **inputs, attention_mask=torch.ones_like(inputs["input_ids"]), max_new_tokens=request.max_new_tokens, **options
    )
    return out[0, inputs["input_ids"].shape[1] :].tolist()


def check_traffic(model, seed, count=10, pictures=False, draft=None, reference=None, **options):
    draw = random.Random(seed)
    requests = list(random_requests(model, draw, count, pictures))
    run_traffic(Scheduler(model, draft, **options), requests, draw)
    for request in requests:
        expected = alone(reference or model, request)
        assert request.tokens == (expected[: len(request.tokens)] if request.cancelled else expected)
    return requests
