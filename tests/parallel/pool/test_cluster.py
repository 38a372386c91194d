"""Two hosts, as network namespaces joined by a virtual cable, with the second's workers started by torchrun."""

import json
import os
import queue
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from comfy_server import until
from comfyui_lockstep import Engine, InputError, Parallel, Pipeline, WorkerError, generate
from comfyui_lockstep.parallel.pool.client import process
from comfyui_lockstep.parallel.pool.client.startup import check_agreement
from comfyui_lockstep.parallel.pool.messages import Envelope, Joining
from comfyui_lockstep.parallel.pool.protocol import Channel, encode

SECRET = "a secret for this test"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    names = [f"lockstep-{os.getpid()}-{host}" for host in "ab"]
    try:
        for name in names:
            ip(f"netns add {name}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces cannot be made here")
    try:
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            for command in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        environment = os.environ | {"LOCKSTEP_ADDRESS": "10.77.0.1:29400", "LOCKSTEP_SECRET": SECRET}
        script = [
            sys.executable,
            Path(__file__).parents[2] / "two_hosts.py",
            names[1],
            tmp_path_factory.mktemp("hosts"),
        ]
        output = subprocess.check_output(["ip", "netns", "exec", names[0], *script], env=environment, timeout=600)
        return json.loads(output)
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.mark.long
def test_two_hosts_give_the_one_rank_result_with_ulysses_inside_each(found):
    assert found["difference"] < 1e-4
    assert found["forwards"] == [12] * 4
    assert set(found["ulysses hosts"]) == {1}


@pytest.mark.long
def test_a_wrong_secret_is_turned_away(found):
    assert "has another LOCKSTEP_SECRET" in found["stranger"]


@pytest.mark.long
def test_a_model_that_differs_is_refused_and_the_pool_stays(found):
    kind, message, state = found["changed"]
    assert (kind, state) == ("InputError", "idle")
    assert "diffusion_pytorch_model.safetensors is missing or different on 10.77.0.2" in message


@pytest.mark.long
def test_a_cut_link_is_an_error(found):
    kind, message, _ = found["lost"]
    assert kind == "WorkerError"
    assert "remote at 10.77.0.2" in message
    assert found["cut"] < 8 + 3


def test_other_machines_are_off_unless_the_operator_turns_them_on(monkeypatch):
    monkeypatch.delenv("LOCKSTEP_ADDRESS", raising=False)
    with pytest.raises(InputError, match=r"LOCKSTEP_ADDRESS.*LOCKSTEP_SECRET"):
        generate(Pipeline("demo", parallel=Parallel("cpu,remote")), "a red circle", engine=Engine())


def test_versions_must_agree():
    pool = SimpleNamespace(peers=[SimpleNamespace(host=host) for host in ("", "far")])
    with pytest.raises(InputError, match=r"far has torch 2\.13, and this machine 2\.14"):
        check_agreement([SimpleNamespace(versions={"torch": version}) for version in ("2.14", "2.13")], pool, ["torch"])


@pytest.fixture
def address(monkeypatch):
    """On loopback, for a pool of this test's own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    monkeypatch.setenv("LOCKSTEP_ADDRESS", f"{host}:{port}")
    monkeypatch.setenv("LOCKSTEP_SECRET", SECRET)
    return host, port


def assemble(command, seconds):
    return process.assemble(["cpu", "remote"], command, queue.SimpleQueue(), seconds, lambda: False)


def test_a_pool_with_other_machines_admits_no_worker_that_does_not_sign(address):
    def connection():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(address)

    with ThreadPoolExecutor(1) as threads, ExitStack() as channels:
        peers = threads.submit(assemble, [sys.executable, "-c", "import time; time.sleep(3)"], 1)
        for rank in range(2):
            channel = channels.enter_context(closing(Channel(until(connection, 5))))
            channel.authenticate(SECRET, serving=False)
            with suppress(ConnectionError):  # it may be turned away before it has ended
                channel.send(encode(Envelope(0, Joining(remote=False, rank=rank))))
        with pytest.raises(WorkerError, match="0 of 1 local and 0 of 1 remote workers had joined"):
            peers.result()


@pytest.mark.long
def test_it_admits_its_own_workers_and_those_from_afar(address):
    with subprocess.Popen(process.COMMAND, stdout=subprocess.DEVNULL) as remote:
        try:
            peers = assemble(process.COMMAND, 60)
            process.stop(peers, [peers[0].process])
        finally:
            remote.kill()
    assert [peer.host for peer in peers] == ["", "127.0.0.1"]
