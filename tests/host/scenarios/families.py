"""Each family, plain and with a LoRA."""

from functools import cache, partial

from bench import JOBS, compare, how_it_ran, with_lora
from comfyui import difference, spread

import nodes


@cache
def _stock(name):
    """The MODEL without and with the LoRA, and what stock ComfyUI makes of each."""
    job = JOBS[name]
    model = job.load()
    patched = with_lora(model)
    return model, patched, job.sample(model), job.sample(patched)


def matches(name, ranks):
    model, patched, expected, expected_patched = _stock(name)
    with_it = JOBS[name].sample(spread(patched, ranks, ulysses=ranks))
    facts = how_it_ran()
    without = JOBS[name].sample(spread(model, ranks, ulysses=ranks))
    return facts | {
        "plain ran": how_it_ran(),
        "plain": difference(without, expected),
        "lora": difference(with_it, expected_patched),
        "lora_effect": difference(expected_patched, expected),
    }


def from_an_image(name, ranks):
    """`effect` is how far another image moves stock's result."""
    job = JOBS[name]

    def run(model, gain=1):
        image = {"samples": gain * job.start()["samples"]}
        prompts = job.conditioning(1), job.conditioning(2)
        return nodes.KSampler().sample(model, 1, 3, 2.0, "euler", "simple", *prompts, image, denoise=0.5)[0]

    model = job.load()
    return compare(model, run, ranks) | {"effect": difference(run(model, -1), run(model))}


def on(ranks):
    from_images = {
        f"image to image {name} {ranks}": partial(from_an_image, name, ranks) for name in ("flux", "qwen", "z_image")
    }
    return {f"family {name} {ranks}": partial(matches, name, ranks) for name in JOBS} | from_images
