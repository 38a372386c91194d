"""Seeded properties of what reads outside input: the device string, the control channel and checkpoint headers."""

import contextlib
import json
import pickle
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from comfyui_lockstep import InputError, Lora, Parallel, Pipeline
from comfyui_lockstep.parallel.common.checkpoint import Checkpoint
from comfyui_lockstep.parallel.common.settings import Deadlines
from comfyui_lockstep.parallel.common.specs import Request, parse_devices
from comfyui_lockstep.parallel.common.work import LinkSpeed
from comfyui_lockstep.parallel.pipeline import messages  # noqa: F401  it declares Lora
from comfyui_lockstep.parallel.pipeline.files.folder import hub_id
from comfyui_lockstep.parallel.pipeline.files.formats import read_weights
from comfyui_lockstep.parallel.pipeline.files.lora import read_lora
from comfyui_lockstep.parallel.pool import protocol
from comfyui_lockstep.parallel.pool.messages import Call, Done, Envelope, Notice, Phase, Speeds
from comfyui_lockstep.parallel.pool.protocol import Channel, ProtocolError, decode, encode
from comfyui_lockstep.parallel.pool.worker.service import Service
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

seeded = settings(derandomize=True, deadline=None, max_examples=200)
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


def trees(keys):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=8
    )


@pytest.mark.parametrize("text", [" 0, 1 ", "CUDA:0,cuda: 1", "0;1", "0,1,", "0 1", "00,\t01\n"])
def test_device_lists_as_people_type_them(text):
    assert parse_devices(text) == ("cuda:0", "cuda:1")


@pytest.mark.parametrize("text", ["gpu0", "-1", "0,auto", "cuda:", "0.5", "remote", "cpu," * 65])
def test_other_device_lists_are_refused(text):
    with pytest.raises(InputError, match="devices"):
        parse_devices(text)


@seeded
@given(st.text() | st.text("cudapCUDA:01, ;to"))
def test_any_device_string_is_refused_or_has_one_normal_form(text):
    with contextlib.suppress(InputError):
        normal = Parallel(text).devices
        assert Parallel(normal).devices == normal
        assert parse_devices(normal) == parse_devices(text)


@pytest.mark.parametrize(
    "text", [" Qwen/Qwen-Image ", "https://huggingface.co/Qwen/Qwen-Image/tree/main", "Qwen/Qwen-Image/"]
)
def test_hub_ids_as_people_paste_them(text):
    assert hub_id(text) == "Qwen/Qwen-Image"


@pytest.mark.parametrize("text", ["/etc/passwd", "../models", "a/../b", "a/b/c", "C:\\models", "name"])
def test_a_path_is_no_hub_id(text):
    assert hub_id(text) is None


def sent(value):
    return decode(encode(Envelope(1, Done(value)))).body.reply


@seeded
@given(trees(st.text() | st.just("$")))
def test_json_goes_through_a_message_unchanged(value):
    assert sent(value) == value


def test_tuples_bytes_keys_and_nested_dataclasses_keep_their_types():
    value = {
        1: (b"\0\xff", [(), []]),
        (2, "a"): Speeds(1.0, LinkSpeed(2.0, 0.0), LinkSpeed(float("inf"), 3.0), 4.0),
        "$": b"",
    }
    assert sent(value) == value


def test_only_declared_dataclasses_travel():
    with pytest.raises(InputError, match="Pipeline cannot be sent"):
        sent(Pipeline("demo"))
    text, tensors = encode(Envelope(1, Done(Lora("/a"))))
    with pytest.raises(ProtocolError, match="Pipeline"):
        decode((text.replace(b'"Lora"', b'"Pipeline"'), tensors))


def test_every_call_has_a_deadline_and_one_handler():
    service = Service(mock.MagicMock(remote=False), 0)
    handled = [handler.kind for owner in (service, *service.rank.routes) for handler in owner.handlers()]
    assert Counter(handled) == Counter(Call.__subclasses__())
    assert [kind for kind in handled if "phase" not in vars(kind)] == []
    assert all(getattr(Deadlines(), phase.name.lower()) > 0 for phase in Phase)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.uint8, torch.int64])
def test_tensors_views_and_specs_go_through_a_message(dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(dtype)
    tensors, spec = (
        [whole, whole, whole[1], whole.mT, whole[:0], whole[0, 0, 0]],
        Request("é", stage2_lora=Lora("/a b")),
    )
    found = sent({"tensors": tensors, "spec": spec})
    assert found["spec"] == spec
    assert all(a.dtype == dtype and torch.equal(a, b) for a, b in zip(found["tensors"], tensors, strict=True))


@seeded
@given(
    st.binary()
    | trees(st.sampled_from(["$", "number", "body", "key", "items", "path"])).map(
        lambda tree: json.dumps(tree).encode()
    ),
    st.binary() | st.just(pickle.dumps(torch.ones(1))),
)
def test_any_frames_are_a_message_or_a_protocol_error(text, tensors):
    with contextlib.suppress(ProtocolError):
        assert isinstance(decode((text, tensors)).body, Call | Notice)


@seeded
@given(st.binary(max_size=600) | st.binary(max_size=300).map(lambda data: len(data).to_bytes(8, "little") + data))
def test_no_bytes_get_past_the_handshake_or_hang_it(data):
    ours, theirs = socket.socketpair()
    with theirs, contextlib.closing(Channel(ours)) as channel:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises((AuthenticationError, OSError)):
            channel.authenticate("a secret", serving=True)


def test_the_right_secret_opens_the_channel_and_a_huge_frame_is_refused_unread():
    server, client = map(Channel, socket.socketpair())
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(client.authenticate, "a secret", serving=False)
        server.authenticate("a secret", serving=True)
        joined.result()
    client.socket.sendall((protocol.MAX_MESSAGE + 1).to_bytes(8, "little"))
    with pytest.raises(ProtocolError, match="past the limit"):
        server.receive()
    for channel in (server, client):
        channel.close()


def test_a_message_past_the_limit_is_refused_before_it_is_built():
    with pytest.raises(InputError, match="limit is 16 GB"):
        sent(torch.zeros(1).expand(2**33))


_KEYS = ["a.weight", "a.weight_scale", "a.input_scale", "a.bias", "b.weight", "b.weight_scale"]
_LORA_KEYS = [f"a.{part}" for part in ("lora_up.weight", "lora_down.weight", "alpha", "diff", "lokr_w1", "lokr_w2_b")]
_tensors = st.builds(
    lambda shape, dtype: torch.zeros(shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.uint8, torch.int8, torch.float8_e4m3fn]),
)
_metadata = st.dictionaries(
    st.sampled_from(["format", "lora_adapter_metadata"]),
    st.text(max_size=5) | trees(st.sampled_from(["alpha_pattern", "transformer", "lora_alpha"])).map(json.dumps),
    min_size=1,
)


@st.composite
def files(draw, keys):
    data = bytearray(
        save(draw(st.dictionaries(st.sampled_from(keys), _tensors, max_size=5)), draw(st.none() | _metadata))
    )
    for place, value in draw(st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=1)):
        data[place] = value
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])


@settings(seeded, max_examples=500)
@given(files(_KEYS) | st.binary().map(b"GGUF".__add__), st.sampled_from([".safetensors", ".gguf"]))
def test_no_header_crashes_the_model_loader(tmp_path_factory, data, suffix):
    path = tmp_path_factory.getbasetemp() / f"fuzzed módel{suffix}"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        read_weights(Checkpoint([path]))
    except InputError as error:
        assert "fuzzed módel" in str(error)


@settings(seeded, max_examples=500)
@given(files(_LORA_KEYS))
def test_no_header_crashes_the_lora_reader(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        assert all(min(patch.shape) > 0 for patches in read_lora(Lora(str(path))).values() for patch in patches)


@pytest.mark.parametrize("sent", ["as it was", "changed", "twice", "with another secret"])
def test_a_signed_channel_takes_only_what_its_peer_has_signed(sent):
    server, worker = map(Channel, socket.socketpair())
    with ThreadPoolExecutor(1) as threads, contextlib.closing(server), contextlib.closing(worker):
        signing = threads.submit(worker.sign_messages, "a secret", serving=False)
        server.sign_messages("another" if sent == "with another secret" else "a secret", serving=True)
        signing.result()
        frames, wire = (b"a pickle", b"tensors"), []
        with mock.patch.object(server, "socket", SimpleNamespace(sendall=wire.append)):
            server.send(frames)
        data = b"".join(wire)
        server.socket.sendall(data.replace(b"pickle", b"Pickle") if sent == "changed" else 2 * data)
        if sent in ("as it was", "twice"):
            assert worker.receive() == frames
        if sent != "as it was":
            with pytest.raises(ProtocolError, match="not signed"):
                worker.receive()
