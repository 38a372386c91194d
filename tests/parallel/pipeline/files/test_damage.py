"""One damage to a folder or a LoRA gives the stock result on a complete model, or a refusal that names the file.

A file, tensor or field is removed, renamed, retyped or added. Each trial's number is its seed. With LOCKSTEP_SOAK_JOBS
set, there are that many trials.
"""

import json
import os
import random
import shutil

import diffusers as d
import peft
import pytest
import stock
import torch
from comfyui_lockstep import InputError, Lora
from damage import edit_tensors, still_warm

TRIALS = int(os.environ.get("LOCKSTEP_SOAK_JOBS", 16))
CASES = ("schnell-few-tokens", "qwen", "z_image-turbo", "wan22", "flux-img2img", "chronoedit", "ltx2-two-stage")
WAYS = ("removed", "renamed", "retyped", "added")


def damage_file(file, way, rng):
    if way == "removed":
        file.unlink()
    elif way == "renamed":
        file.rename(file.with_stem(f"{file.stem} (1)"))
    elif way == "retyped":
        file.write_bytes(rng.choice([b"", b"[]", b"<html>Not found</html>", file.read_bytes()[:-20]]))
    else:
        stray = shutil.copy(file, file.with_stem("a"))
        if file.suffix == ".safetensors":
            edit_tensors(stray, lambda tensors: {key: 2 * tensor for key, tensor in tensors.items()})
    return "the file"


def damage_entry(entries, way, rng, retypes):
    key = rng.choice(sorted(entries))
    if way == "removed":
        del entries[key]
    elif way == "renamed":
        entries[f"old_{key}"] = entries.pop(key)
    elif way == "retyped":
        entries[key] = rng.choice(retypes(entries[key]))
    else:
        entries[f"{key}_extra"] = entries[key].clone() if torch.is_tensor(entries[key]) else entries[key]
    return f"{key} ({entries.get(key)!s:.30})"


def damage(file, rng):
    """Says what it did."""
    way, done = rng.choice(WAYS), []
    if file.suffix == ".jinja" or rng.random() < 0.2:
        return f"{damage_file(file, 'removed' if file.suffix == '.jinja' else way, rng)} is {way}"
    if file.suffix == ".json":
        content = json.loads(file.read_text())
        done.append(damage_entry(content, way, rng, lambda value: [json.dumps(value), None, [value], {}]))
        file.write_text(json.dumps(content))
    else:

        def change(tensors):
            done.append(damage_entry(tensors, way, rng, lambda x: [x.double(), x.half(), x.long(), x[None]]))
            return tensors

        edit_tensors(file, change)
    return f"{done[0]} is {way}"


def complete_pipeline(folder, adapter):
    """Raises if the libraries do, or if they leave any weight at its random start."""
    pipes = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        pipes.append(d.DiffusionPipeline.from_pretrained(folder))
        if adapter:
            peft.PeftModel.from_pretrained(pipes[-1].transformer, adapter)
    for name, part in pipes[0].components.items():
        if isinstance(part, torch.nn.Module):
            torch.testing.assert_close(part.state_dict(), pipes[1].components[name].state_dict(), rtol=0, atol=0)
    return pipes[0]


def save_adapter(folder, path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["to_q", "to_v"], init_lora_weights=False)
    peft.get_peft_model(stock.load(folder).transformer, config).save_pretrained(path)
    (path / "README.md").unlink()
    return path


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, TRIALS))]
)
def test_damage_never_gives_another_picture_or_a_restart(jobs, tmp_path, seed):
    rng = random.Random(seed)
    case = CASES[seed % (len(CASES) if "LOCKSTEP_SOAK_JOBS" in os.environ else 4)]
    (folder, prompt, settings), adapter, loras = jobs.job(case), None, ()
    if rng.random() < 0.25 and case in CASES[:3]:
        root = adapter = save_adapter(folder, tmp_path / "adapter")
        loras = (Lora(str(adapter / "adapter_model.safetensors")),)
        clean = stock.run(folder, prompt, pipe=complete_pipeline(folder, adapter), **settings)
    else:
        root = folder = shutil.copytree(folder, tmp_path / "model")
        clean = jobs.expected(case, ())
    file = rng.choice(sorted(path for path in root.rglob("*") if path.is_file()))
    print(f"{case}: in {file.relative_to(root)}, {damage(file, rng)}")

    with still_warm(jobs):
        try:
            result = jobs.pools.run(2, folder, prompt, loras, **settings)
        except InputError as error:
            assert file.name in str(error) and (file.parent == root or file.parent.name in str(error))
        else:
            try:
                stock.assert_matches(result, clean)
            except AssertionError:
                pipe = complete_pipeline(folder, adapter)
                stock.assert_matches(result, stock.run(folder, prompt, pipe=pipe, **settings))
    shutil.rmtree(root)
