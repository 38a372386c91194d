"""A backend for torch.compile that is as unforgiving as CUDA graphs can be, for CPU ranks.

A graph keeps the weights that it first saw at its place in a forward, copies other inputs into buffers of its own, and
its results are overwritten when the next forward begins. Each trace is noted in a file, as the names of its operations.
"""

import json
import os
from pathlib import Path

import torch

_places, _results = {}, []


def next_forward():
    _places.clear()
    while _results:
        _results.pop().fill_(torch.nan)


def backend(folder, graph, _):
    with Path(folder, os.environ["RANK"]).open("a") as file:
        print(json.dumps([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]), file=file)
    recordings = {}

    def replay(*inputs):
        place = _places[replay] = _places.get(replay, -1) + 1
        key = place, *(getattr(value, "shape", value) for value in inputs)
        is_copied = [type(value) is torch.Tensor for value in inputs]
        if key not in recordings:
            recordings[key] = [
                value.clone() if copied else value for value, copied in zip(inputs, is_copied, strict=True)
            ]
        pairs = [
            pair for pair, copied in zip(zip(recordings[key], inputs, strict=True), is_copied, strict=True) if copied
        ]
        for buffer, value in pairs:
            buffer.copy_(value)
        results = [result.clone() for result in graph(*recordings[key])]
        for buffer, value in pairs:
            if not torch.equal(buffer, value):  # the block has written to its argument
                value.copy_(buffer)
        _results.extend(result for result in results if result.is_floating_point())
        return results

    return replay
