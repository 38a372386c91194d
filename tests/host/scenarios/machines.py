"""A worker that joins as if from another machine, and is slower."""

import os
import secrets
import socket
import subprocess
import sys
from dataclasses import replace
from unittest import mock

from bench import core, how_it_ran, sample, third_party, with_lora
from comfyui import ENGINE, ROOT, difference, spread


def another_machine():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = {"LOCKSTEP_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "LOCKSTEP_SECRET": secrets.token_hex(16)}
    model = third_party.chunked_feed_forward(with_lora(core("wan")))
    ours = spread(model, "cpu,remote", ring=2, cfg_parallel="off")
    with mock.patch.dict(os.environ, cluster):
        worker = subprocess.Popen([sys.executable, ROOT / "parallel/pool/worker/entry.py"])
        try:
            sample(ours, "wan", steps=1)
            ENGINE.pool = replace(ENGINE.pool, hardware=replace(ENGINE.pool.hardware, flops=(2e9, 1e9)))
            found = sample(ours, "wan")
        finally:
            worker.kill()
            ENGINE.stop()
    return how_it_ran() | {
        "difference": difference(found, sample(model, "wan")),
        "tokens": ENGINE.report.stages[0].tokens,
    }


SCENARIOS = {"another machine": another_machine}
