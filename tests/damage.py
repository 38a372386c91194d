"""Changes to the files of a tiny folder or LoRA, and the check that a refusal has cost nothing."""

import json
from contextlib import contextmanager

from safetensors.torch import load_file, save_file


def edit_json(path, without=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


def edit_tensors(path, change):
    tensors = change({key: tensor.clone() for key, tensor in load_file(path).items()})
    path.unlink()  # a worker may have it mapped
    save_file(tensors, path, {"format": "pt"})


@contextmanager
def still_warm(jobs):
    """The pool of two ranks outlives the block, and its next job is exact."""
    engine = jobs.pools.of(2)[1]
    if engine.pool is None:
        jobs.run("schnell-few-tokens", 2)
    pool = engine.pool
    yield
    jobs.check("schnell-few-tokens", 2)
    assert engine.pool is pool
