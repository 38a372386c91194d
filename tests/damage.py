"""Changes to the files of a tiny folder or LoRA, and the check that a refusal has cost nothing."""

import json
import logging
import re
from contextlib import contextmanager

import pytest
from comfy_server import until
from comfyui_lockstep import InputError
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


@contextmanager
def refused(caplog, pattern):
    """The message has no tensor's name or shape. The pattern is in it, or in the log's line that goes on from it."""
    caplog.set_level(logging.INFO)
    with pytest.raises(InputError) as caught:
        yield
    message = str(caught.value)
    assert not re.search(r"\.(weight|bias)|\[\d+, \d+|torch\.Size|ignore_mismatched_sizes", message)
    fault, is_in_the_log, _ = message.partition(". Replace that with the model's own, from its page. The log has")
    if is_in_the_log:
        (message, *_) = until(lambda: [line for line in caplog.messages if f"{fault}: " in line], 5)
    assert re.search(pattern, message), message
