"""The exact outputs of a prompt's nodes on the test server, by way of stand_ins/record.py."""

import torch


def run(server, prompt, keys):
    """The prompt's id, and the tensors in the first output of each of those nodes. ComfyUI must not answer from its
    cache, for then nothing is written."""
    files = {key: f"record {number}.pt" for number, key in enumerate(keys)}
    records = {
        file: {"class_type": "Record", "inputs": {"value": [key, 0], "file": file}} for key, file in files.items()
    }
    job = server.queue(prompt | records)
    event, details, _ = server.outcome(job)
    assert event == "execution_success", details

    tensors = {}
    for key, file in files.items():
        path = server.base / "output" / file
        assert path.exists(), f"{prompt[key]['class_type']} did not run again"
        tensors[key] = torch.load(path)
        path.unlink()
    return job, tensors


def difference(found, expected):
    """Between two outputs of a node: relative, for the tensor that differs most."""
    assert [tensor.shape for tensor in found] == [tensor.shape for tensor in expected]
    assert all(tensor.isfinite().all() for tensor in found)
    assert all(tensor.std() > 0 for tensor in expected)
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(found, expected, strict=True))
