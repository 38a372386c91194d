"""Each family, plain and with a LoRA."""

from functools import cache, partial

from bench import JOBS, how_it_ran, with_lora
from comfyui import difference, spread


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


def on(ranks):
    return {f"family {name} {ranks}": partial(matches, name, ranks) for name in JOBS}
