"""ComfyUI's most used models at their templates' sizes, on a fake card: as stock runs them, and as one rank of two.

    python released.py RESULTS.json MODEL ...

A rank's forwards go through the workers' own `Runner`, in the layout that the planner chooses.
"""

import importlib
import json
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

os.environ["COMFYUI_ARGUMENTS"] = "--use-pytorch-cross-attention"

import comfyui
import torch


def ours(module):
    return importlib.import_module(f"a pack.{module}")


ours("parallel.dropin.worker.start").import_comfyui(torch.device("cpu"))  # as a worker does, before the models

import comfy.model_patcher
import comfy.supported_models
import comfy.utils
from core_files import FULL
from fake_card import CUDA, FakeCard
from torch.testing._internal.distributed.fake_pg import FakeStore
from zoo import pictures

GB = 2**30
forward, planner, exchange = map(
    ours, ["parallel.dropin.worker.forward", "parallel.pool.client.planner.plans", "parallel.context.exchange"]
)
Link, Work = ours("parallel.common.work").LinkSpeed, ours("parallel.common.work").Work
# What a new worker does first, with that many bytes free on its card, and what it does from then on.
_CARDS = {0: ("first on a full card", "off the shortcut"), 80 * GB: ("first with room", "on the shortcut")}
_PCIE = Link(10e9, 1e-4)


@dataclass(frozen=True)
class Released:
    kind: str
    config: dict
    latents: list  # their shapes
    text: tuple
    extra: dict = field(default_factory=dict)  # the rest of the conditioning; a tuple is a tensor's shape


_FLUX2 = {"hidden_size": 6144, "num_heads": 48, "depth": 8, "depth_single_blocks": 48, "axes_dim": [32] * 4}
_WAN_LATENT = (1, 16, 21, 80, 80)
MODELS = {
    "MiniMax-H3": Released(
        "MiniMaxH3",
        {"image_model": "minimax_h3", "adaln_curve_grid": 1025, "time_embed_dim": 8},
        [(1, 24, 37, 30, 54), (1, 32, 2, 207)],
        (1, 256, 5120),
    ),
    "Wan 2.2": Released(
        *FULL["wan22_i2v"],
        [_WAN_LATENT],
        (1, 512, 4096),
        {"concat_latent_image": _WAN_LATENT, "concat_mask": (1, 4, *_WAN_LATENT[2:])},
    ),
    "Qwen-Image": Released(*FULL["qwen"], [(1, 16, 1, 166, 166)], (1, 128, 3584)),
    "LTX-2.3": Released(
        *FULL["ltx23"], [(1, 128, 16, 22, 40), (1, 8, 126, 16)], (1, 1024, 4096 + 2048), {"frame_rate": 24.0}
    ),
    "Z-Image": Released(*FULL["z_image"], [(1, 16, 128, 128)], (1, 128, 2560)),
    "FLUX.2": Released(
        "Flux2",
        pictures.FLUX2 | _FLUX2 | {"context_in_dim": 15360},
        [(1, 128, 64, 64)],
        (1, 512, 15360),
        {"guidance": 4.0},
    ),
}


def on_card(shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=CUDA)


def build(released):
    supported = getattr(comfy.supported_models, released.kind)(dict(released.config))
    supported.set_inference_dtype(torch.bfloat16, None)
    return supported.get_model({}, device=torch.device("meta")).requires_grad_(False).eval()


def load(model):
    for layer in model.diffusion_model.modules():
        for table in (layer._parameters, layer._buffers):
            table |= {name: on_card(x.shape, x.dtype) for name, x in table.items() if x is not None}


def call_of(model, released):
    """The arguments that ComfyUI gives the diffusion model in one step."""
    latents = [on_card(shape) for shape in released.latents]
    x, shapes = comfy.utils.pack_latents(latents) if len(latents) > 1 else (latents[0], None)
    extra = {name: on_card(value) if type(value) is tuple else value for name, value in released.extra.items()}
    conds = model.extra_conds(noise=x, device=CUDA, cross_attn=on_card(released.text), latent_shapes=shapes, **extra)
    conds = {name: cond.process_cond(batch_size=1, area=None).concat([]) for name, cond in conds.items()}
    options = {"cond_or_uncond": [0], "sigmas": on_card(1), "sample_sigmas": on_card(5), "wrappers": {}}

    def catch(*args, **kwargs):
        raise StopIteration(args, kwargs)

    model.diffusion_model.forward = catch
    try:
        model.apply_model(x, on_card(1), transformer_options=options, **conds)
    except StopIteration as caught:
        return caught.args
    finally:
        del model.diffusion_model.forward


def planned(patcher, released, cards):
    """The planner's job and plan for like cards of these sizes in GB."""
    work = Work("sample", 1, 1, 4)
    job = ours("parallel.dropin.client.sizing").planner_job(patcher, released.latents, work, comfyui.pack.Parallel())
    hardware = ours("parallel.pool.client.planner.cost").Hardware(
        (1e14,) * len(cards), ("",) * len(cards), _PCIE, _PCIE, 1e10
    )
    machine = planner.Machine([str(number) for number in range(len(cards))], hardware, [size * GB for size in cards])
    return job, planner.make_plan(job, comfyui.pack.Parallel(), machine)


class _Groups(exchange.Groups):
    def mine(self, groups, on_host=False):
        return exchange.Group(1, 0, self.traffic) if on_host else super().mine(groups)


def fake_link(ranks):
    return ours("parallel.context.links.distributed").DistributedLink(FakeStore(), 0, ranks, "fake", "127.0.0.1")


@contextmanager
def first_rank(patcher, layout, room):
    """Gives what runs one forward on the first of the layout's ranks."""
    model, host = patcher.model.diffusion_model, torch.device("cpu")
    blocks = list(ours("parallel.common.survey").find_blocks(model))
    held = SimpleNamespace(patcher=patcher, digest="1", blocks=blocks, layers=list(model.modules()), shards=None)
    held.room, held.lacks_products = lambda: room, False
    runner = forward.ForwardRunner(held, SimpleNamespace(device=CUDA))
    runner.survey()
    received = ours("parallel.dropin.worker.received")
    link = fake_link(len(layout.ranks))
    team = _Groups(0, len(layout.ranks), link).team(layout)
    scope = ours("parallel.context.split.tensor").Scope(
        team, ours("parallel.context.split.attention").scaled_dot_product_attention
    )
    connection = SimpleNamespace(tick=lambda: None, cancelled=lambda: False)
    meeting = forward.Meeting(scope, team.host, SimpleNamespace(device=host, connection=connection), True)

    def run(args, kwargs):
        rest = {"function": None, "args": args, "kwargs": kwargs, "compile_options": None, "autocast": None}
        before = received.Snapshot()
        call = received.UnpackedCall(kwargs["transformer_options"], rest, [], False, False, [], [], before)
        return runner.run(call, received.ReceivedObjects(host), meeting, None, False)

    try:
        yield run
    finally:
        link.close()


def measure(released):
    model, card, found = build(released), FakeCard(), {}
    patcher = comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))
    _, plan = planned(patcher, released, [80, 80])
    with card:
        load(model)
        args, kwargs = call_of(model, released)
        with card.watching() as found["stock"]:
            model.diffusion_model(*args, **kwargs)
        for room, ways in _CARDS.items():
            with first_rank(patcher, plan.layouts[0], room) as run:
                for way in ways:
                    with card.watching() as found[way]:
                        tally = run(args, kwargs).tally
                    found[way] |= {"shortcuts": tally.shortcuts, "proofs": tally.proofs}
    return found | {"planned": plan.working[0]}


def with_blocks(released, count):
    names = {"Flux2": ("depth", "depth_single_blocks"), "ZImage": ("n_layers",)}.get(released.kind, ("num_layers",))
    return replace(released, config=released.config | dict.fromkeys(names, count // len(names)))


def named(name):
    """Such as "Wan 2.2", or "Wan 2.2/4" for that many blocks."""
    model, _, count = name.partition("/")
    return with_blocks(MODELS[model], int(count)) if count else MODELS[model]


if __name__ == "__main__":
    output, *names = sys.argv[1:]
    with torch.inference_mode():
        Path(output).write_text(json.dumps({name: measure(named(name)) for name in names}))
