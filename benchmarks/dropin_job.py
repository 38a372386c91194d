"""One contender of dropin.py: a ComfyUI that reads jobs from its input, and answers each with its time.

python dropin_job.py FOLDER RANKS
"""

import importlib
import json
import os
import sys
import time
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "host"))

from comfyui import DEVICE, ENGINE, ROOT, config, load_pack, pack, spread

# isort: split
import comfy.model_management
import comfy.sd
import core_files
import torch
import vaes
from comfy.nested_tensor import NestedTensor
from comfy_extras import nodes_freelunch
from figures import short
from safetensors.torch import save_file
from zoo import CASES
from zoo.case import Case, build, random, random_weights

import nodes

load_pack("stand ins", ROOT / "tests" / "stand_ins")
items = importlib.import_module("stand ins.items")
CUDA = DEVICE != "cpu"


def pick(mid, full):
    return full if CUDA else mid


def resized(name, latent, **config):
    return replace(CASES[name], config=CASES[name].config | config, latent=latent)


HEADS, AXES, SIDE = pick(6, 24), [16, 56, 56], pick(64, 128)
WIDTH = 128 * HEADS
WAN = {"dim": WIDTH, "num_heads": HEADS, "ffn_dim": WIDTH * 3, "num_layers": 4, "text_dim": 32}
STREAMS = {"hidden_size": WIDTH, "num_heads": HEADS, "depth": 2, "depth_single_blocks": 2}
FLUX = core_files.FLUX | STREAMS | {"context_in_dim": 32, "vec_in_dim": 16}
LTX = {"num_attention_heads": HEADS, "attention_head_dim": 128, "cross_attention_dim": WIDTH, "num_layers": 3}
LTX |= {
    "audio_connector_num_attention_heads": 2,
    "connector_num_attention_heads": HEADS,
    "connector_attention_head_dim": 128,
}
H3 = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "attention_head_dim": 128, "ffn_hidden_size": 3 * WIDTH}
FRAMES = pick(4, 16)
DEEPEST = pick(4, 10)
SDXL = {"model_channels": pick(96, 320), "num_head_channels": pick(32, 64), "channel_mult": [1, 2, 4]}
SDXL |= {"context_dim": pick(608, 2048)}
SDXL |= {"num_res_blocks": [2, 2, 2], "transformer_depth": [0, 0, *[pick(1, 2)] * 2, *[DEEPEST] * 2]}
SDXL |= {"transformer_depth_output": [0, 0, 0, *[pick(1, 2)] * 3, *[DEEPEST] * 3], "transformer_depth_middle": DEEPEST}
# These go through a file and ComfyUI's own loader.
FILES = {
    "wan": Case("WAN21_T2V", core_files.WAN | WAN, (1, 16, FRAMES, 36, 36), (pick(64, 512), 32)),
    "flux": Case("Flux", FLUX, (1, 16, SIDE, SIDE), (pick(64, 512), 32), {"pooled_output": random(1, 16)}),
}
DEEP = {"hidden_size": WIDTH * 2 // 3, "num_heads": HEADS * 2 // 3, "depth": 10, "depth_single_blocks": 20}
FILES["flux_deep"] = replace(FILES["flux"], config=FLUX | DEEP, latent=(1, 16, SIDE, SIDE * 3 // 4))
FILES["wan_long"] = replace(FILES["wan"], latent=(1, 16, 4 * FRAMES, 36, 36))
# ComfyUI's loader takes some of these to be full size.
BUILT = {
    "flux2": resized("Flux2", (1, 128, SIDE // 2, SIDE // 2), **STREAMS, axes_dim=[32] * 4),
    "qwen": resized(
        "QwenImage",
        (1, 16, 1, SIDE, SIDE),
        num_attention_heads=HEADS,
        attention_head_dim=128,
        num_layers=4,
        axes_dims_rope=AXES,
    ),
    "z_image": replace(
        resized("ZImage", (1, 16, SIDE, SIDE), dim=WIDTH, n_heads=HEADS, n_kv_heads=HEADS, axes_dims=[32, 48, 48]),
        shrink=None,
    ),
    "ltx2": replace(
        resized("LTXAV", {"samples": NestedTensor((random(1, 128, FRAMES, 18, 18), random(1, 8, 26, 16)))}, **LTX),
        text=(8, WIDTH + 24),
    ),
    "sdxl": replace(resized("SDXL", (1, 4, SIDE, SIDE), **SDXL), text=(77, SDXL["context_dim"])),
    "minimax_h3": replace(
        resized(
            "MiniMaxH3",
            {"samples": NestedTensor((random(1, 24, FRAMES, 36, 36), random(1, 32, 2, 11)))},
            **H3,
            num_layers=4,
        ),
        extra={},
    ),
}


PATCHES = {
    "wan": items.by_prompt,
    "sdxl": lambda model: nodes_freelunch.FreeU_V2.execute(items.image_prompt(model), 1.3, 1.4, 0.9, 0.2)[0],
}


@lru_cache(maxsize=1)
def load(folder, model):
    name, _, form = model.partition(" ")
    if form == "patched":
        case, patcher = load.__wrapped__(folder, name)
        return case, PATCHES[name](patcher)
    if name in BUILT:
        return BUILT[name], BUILT[name].load()
    case, path = FILES[name], Path(folder) / f"{model}.safetensors"
    if not path.exists():
        weights = random_weights(build(case.kind, case.config, torch.device("meta")).diffusion_model)
        weights = {key: weight.to(pick(torch.float32, torch.bfloat16)) for key, weight in weights.items()}
        metadata = {"config": json.dumps({"transformer": case.config})} if name.startswith("wan") else None
        save_file(core_files.quantized(weights, "int8_tensorwise") if form else weights, path, metadata)
    return case, comfy.sd.load_diffusion_model(str(path))


def devices(ranks):
    return ",".join(str(rank % torch.cuda.device_count()) for rank in range(ranks)) if CUDA else ranks


wan_vae = lru_cache(maxsize=1)(vaes.wan)


def decode(folder, ranks):
    vae, latent = wan_vae(folder, pick(8, 96)), random(1, 16, pick(3, 21), pick(20, 90), pick(26, 160))
    if ranks:
        (vae,) = pack.NODE_CLASS_MAPPINGS["LockstepParallelVAE"]().apply(vae, config(devices(ranks)))
    start = time.perf_counter()
    nodes.VAEDecodeTiled().decode(vae, {"samples": latent}, pick(64, 512), pick(16, 64))
    return {
        "seconds": time.perf_counter() - start,
        "sent": 0,
        "layout": f"tiles {ENGINE.report.tiles}" if ranks else "",
    }


flux_vae = lru_cache(maxsize=1)(vaes.flux)


def plain_vae(folder, ranks, model, weigh):
    """Lockstep chooses by itself whether to share it, as it does for a user whose workers are running."""
    kind, method = model.split()
    if kind == "picture":
        vae, shape = flux_vae(pick(64, 128)), (1, 16, pick(32, 128), pick(32, 128))
    else:
        vae, shape = wan_vae(folder, pick(32, 96)), (1, 16, pick(3, 21), pick(32, 60), pick(10, 104))
    if method == "decode":
        node, source = nodes.VAEDecode().decode, {"samples": random(*shape)}
    else:
        frames = 4 * shape[2] - 3 if kind == "video" else 1
        node, source = nodes.VAEEncode().encode, random(frames, 8 * shape[-2], 8 * shape[-1], 3).sigmoid()
    if ranks:
        start_pool(ranks)
        (vae,) = pack.NODE_CLASS_MAPPINGS["LockstepParallelVAE"]().apply(vae, config(devices(ranks)))
    processes = [rank.pid for rank in ENGINE.pool.ranks] if ranks else [os.getpid()]
    if weigh:
        node(vae, source)  # so that the first call's imports and kernels do not count
    idle = [start_weighing(pid) for pid in processes] if weigh else []
    ENGINE.report = None
    start = time.perf_counter()
    node(vae, source)
    answer = {"seconds": time.perf_counter() - start, "sent": 0, "layout": "ComfyUI"}
    if weigh:
        answer["peak"] = max(peak_of(pid) - before for pid, before in zip(processes, idle, strict=True))
    if ENGINE.report and ENGINE.report.stages:
        stage = ENGINE.report.stages[0]
        answer |= {"sent": max(stage.bytes_sent), "layout": f"bands {stage.tokens}"}
    return answer


@cache
def start_pool(ranks):
    CASES["Flux"].sample(spread(CASES["Flux"].load(), devices(ranks), ulysses=ranks))


def memory_of(pid):
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): 1024 * int(words[1]) for words in lines if words[-1] == "kB"}


def start_weighing(pid):
    """Forgets the process's peak so far, and gives the bytes that it holds."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory_of(pid)["RssAnon"]


def peak_of(pid):
    """Without the libraries and the weights, which are mapped."""
    memory = memory_of(pid)
    return memory["VmHWM"] - memory["RssFile"] - memory["RssShmem"]


def run(folder, ranks, model, steps, batch, cfg, wire="exact", weigh=False):
    if model.endswith(("decode", "encode")):
        return plain_vae(folder, ranks, model, weigh)
    if model == "vae":
        return decode(folder, ranks)
    case, patcher = load(folder, model)
    if isinstance(case.latent, tuple):
        case = replace(case, latent=(batch, *case.latent[1:]))
    if ranks:
        patcher = spread(patcher, devices(ranks), wire=wire)
    start = time.perf_counter()
    case.sample(patcher, cfg, steps)  # its result is in RAM, so a GPU has finished
    answer = {"seconds": time.perf_counter() - start}
    if ranks and ENGINE.report.one_card:
        answer |= {"sent": 0, "layout": "ComfyUI"}
    elif ranks:
        stage = ENGINE.report.stages[0]
        answer |= {"sent": max(stage.bytes_sent) / steps, "layout": short(stage.layout)}
    return answer


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        with torch.inference_mode():
            print(json.dumps(run(sys.argv[1], int(sys.argv[2]), **json.loads(line))), file=answers, flush=True)
