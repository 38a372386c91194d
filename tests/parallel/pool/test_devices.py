"""Which cards `auto` takes, with stand-ins for NVML and for what CUDA shows this process."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from comfyui_lockstep import InputError, Parallel
from comfyui_lockstep.parallel.common import cards
from comfyui_lockstep.parallel.common.cards import Card, counting_other_processes, free_bytes
from comfyui_lockstep.parallel.pool.client import devices, process
from comfyui_lockstep.parallel.pool.client.devices import (
    VISIBLE,
    environment_for,
    left_out,
    resolve_devices,
    why_one_card,
)

GB, AUTO = 2**30, Parallel()
FIRST = Card("GPU-a", "RTX 4080", 16 * GB, 15 * GB, (8, 9))
SECOND = Card("GPU-b", "RTX 3060", 12 * GB, 12 * GB, (8, 6))


class NVMLError(Exception):
    pass


def nvml(installed):
    def handle(index):
        if installed[index] is None:
            raise NVMLError("GPU is lost")
        return installed[index]

    return SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: len(installed),
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetUUID=lambda card: card.uuid,
        nvmlDeviceGetName=lambda card: card.name,
        nvmlDeviceGetMemoryInfo=lambda card: card,
        nvmlDeviceGetCudaComputeCapability=lambda card: card.capability,
    )


def as_torch_sees(card):
    uuid, is_integrated = card.uuid.removeprefix("GPU-"), "Graphics" in card.name
    return SimpleNamespace(uuid=uuid, name=card.name, total_memory=card.total, is_integrated=is_integrated)


@pytest.fixture
def machine(monkeypatch):
    def set_up(installed, visible=None, by_user=False, cuda_device=None, has_nvml=True, inherited=None):
        """With `visible`, the variable is set: by ComfyUI, unless the user had set it before."""
        seen = visible or installed
        at_start = inherited or ({VISIBLE.lower(): "0"} if by_user else {})
        cards._nvml.cache_clear()
        monkeypatch.setitem(sys.modules, "pynvml", nvml(installed) if has_nvml else None)
        arguments = SimpleNamespace(cuda_device=cuda_device, default_device=None)
        monkeypatch.setitem(sys.modules, "comfy.cli_args", SimpleNamespace(args=arguments))
        monkeypatch.setenv(VISIBLE, "0") if visible else monkeypatch.delenv(VISIBLE, raising=False)
        monkeypatch.setattr(devices, "_environment_at_start", lambda: at_start)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(seen))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (15 * GB, 16 * GB))
        properties = list(map(as_torch_sees, seen))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda x: properties[getattr(x, "index", x)])

    yield set_up
    cards._nvml.cache_clear()


def test_a_card_that_comfyui_hides_is_found_and_each_worker_sees_only_its_own(machine):
    machine([SECOND, None, FIRST], visible=[FIRST])  # NVML goes by the slots, and CUDA puts the fastest first
    assert resolve_devices(AUTO) == resolve_devices(Parallel("0,1")) == ("cuda:0", "cuda:1")
    assert why_one_card(AUTO, "cuda") == ""
    assert environment_for("cuda:0") == {"LOCKSTEP_DEVICE": "cuda:0", VISIBLE: "GPU-a"}
    assert environment_for("cuda:1") == {"LOCKSTEP_DEVICE": "cuda:0", VISIBLE: "GPU-b"}


@pytest.mark.parametrize("choice", [{"by_user": True}, {"cuda_device": "0"}])
def test_the_users_own_choice_is_obeyed(machine, choice):
    machine([FIRST, SECOND], visible=[FIRST], **choice)
    assert resolve_devices(AUTO) == ("cuda:0",)
    assert "--cuda-device" in why_one_card(AUTO, "cuda")
    with pytest.raises(InputError, match="shows 1 GPU"):
        resolve_devices(Parallel("0,1"))


@pytest.mark.parametrize("by_user", [False, True])
def test_managers_restart_keeps_hidden_cards_hidden_and_the_users_choice_a_choice(machine, monkeypatch, by_user):
    """The restarted process starts with all that the last one had set. After an install, that had no Lockstep."""
    set_by_comfyui = {"MIMALLOC_PURGE_DELAY": "0", "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
    monkeypatch.setattr(os, "environ", dict(set_by_comfyui))
    machine([FIRST, SECOND], visible=[FIRST], by_user=by_user)
    for _ in range(2):
        if by_user:
            devices.note_chosen_cards()
        machine([FIRST, SECOND], visible=[FIRST], inherited=dict(os.environ))
        devices.note_chosen_cards()
        assert len(resolve_devices(AUTO)) == (1 if by_user else 2)


def test_without_nvml_an_integrated_gpu_is_left_out(machine):
    machine([FIRST, Card("GPU-c", "Radeon Graphics", 30 * GB, 30 * GB, (11, 0)), SECOND], has_nvml=False)
    assert resolve_devices(AUTO) == ("cuda:0", "cuda:2")
    assert left_out(AUTO) == ["the Radeon Graphics is a part of the processor"]


def test_one_card_is_left_to_comfyui_unless_a_setting_needs_a_worker(machine):
    machine([FIRST], visible=[FIRST])
    assert why_one_card(AUTO, "cuda") == "this machine has only one"
    assert why_one_card(Parallel(step_cache=0.1), "cuda") == why_one_card(Parallel("0,0"), "cuda") == ""


def test_without_nvml_the_visible_cards_still_work_and_the_fix_is_named(machine):
    machine([FIRST, SECOND], has_nvml=False)
    assert resolve_devices(AUTO) == ("cuda:0", "cuda:1")
    assert environment_for("cuda:1") == {"LOCKSTEP_DEVICE": "cuda:1"}
    machine([FIRST, SECOND], visible=[FIRST], has_nvml=False)
    assert "pip install nvidia-ml-py" in why_one_card(AUTO, "cuda")


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (Card("GPU-c", "T400", 2 * GB, 2 * GB, (7, 5)), "the T400 has only 2 GB"),
        (Card("GPU-c", "GTX 1080", 8 * GB, 8 * GB, (6, 1)), "the GTX 1080 is too old for this torch"),
        (Card("GPU-c", "RTX 3090", 24 * GB, GB // 4, (8, 6)), "another program has filled the RTX 3090"),
    ],
)
def test_a_card_that_cannot_help_is_left_out_unless_it_is_asked_for(machine, odd, reason):
    machine([FIRST, odd, SECOND], visible=[FIRST])
    assert resolve_devices(AUTO) == resolve_devices(Parallel(ulysses=2)) == ("cuda:0", "cuda:2")
    assert left_out(AUTO) == [reason]
    assert len(resolve_devices(Parallel(ulysses=3))) == len(resolve_devices(Parallel("0,1,2"))) == 3
    machine([FIRST, odd])
    assert why_one_card(AUTO, "cuda") == reason


def test_a_card_that_our_own_worker_has_filled_stays(machine):
    machine([FIRST, replace(SECOND, free=0)])
    command = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment_for("cuda:1"), **pipes) as worker:
        worker.stdout.readline()
        found = resolve_devices(AUTO)
        worker.communicate(b"\n")
    assert found == ("cuda:0", "cuda:1")


@pytest.mark.parametrize("kind", ["xpu", "mps", "privateuseone"])
def test_hardware_that_is_not_supported_never_gets_cpu_ranks(machine, kind):
    machine([])
    assert kind in why_one_card(Parallel(step_cache=0.1), kind)


def test_free_memory_counts_other_processes_as_windows_does_not(machine):
    machine([replace(FIRST, free=4 * GB)])
    card = torch.device("cuda", 0)

    def stock(dev=None, torch_free_too=False):
        return (16 * GB, GB) if torch_free_too else 16 * GB  # with what torch has cached

    assert free_bytes(card) == 4 * GB
    assert counting_other_processes(card, stock) == 5 * GB
    assert counting_other_processes(card, stock, card, torch_free_too=True) == (5 * GB, GB)
    assert counting_other_processes(card, stock, torch.device("cpu")) == 16 * GB


@pytest.mark.parametrize(("flags", "passed"), [(["-s", "-B"], "-B -s"), (["-I"], "-s"), (["-E"], "")])
def test_workers_get_the_interpreters_flags_but_none_that_hides_our_variables(monkeypatch, flags, passed):
    code = "import subprocess; print(*subprocess._args_from_interpreter_flags())"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    own = subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True, env=clean).stdout
    monkeypatch.setattr(subprocess, "_args_from_interpreter_flags", own.split)
    assert " ".join(process._interpreter_flags()) == passed


@pytest.mark.skipif(sys.platform != "win32", reason="only ComfyUI on Windows hides cards")
def test_windows_still_knows_what_the_user_had_set(monkeypatch):
    monkeypatch.setenv("SET_AFTER_THE_START", "1")
    names = set(map(str.upper, devices._environment_at_start()))
    assert "PATH" in names
    assert "SET_AFTER_THE_START" not in names
