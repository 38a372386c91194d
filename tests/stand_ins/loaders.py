"""Loaders in the ways of the usual packs. None tells ComfyUI how to load its model again."""

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import gguf
import torch
from safetensors import safe_open


class Packed(torch.Tensor):
    """A GGUF file's bytes, which say that they have the weight's shape."""

    def __init__(self, *, true_shape):
        self.true_shape = true_shape

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        vars(moved).update(vars(self))
        return moved

    def detach(self):
        return self

    def clone(self, *args, **kwargs):
        return self

    def new_empty(self, size):
        return super().new_empty(size)

    @property
    def shape(self):
        return vars(self).get("true_shape") or self.size()


def _unpacked(weight, dtype):
    blocks = weight.reshape(-1, 34)
    values = blocks[:, :2].contiguous().view(torch.float16).to(dtype) * blocks[:, 2:].view(torch.int8)
    key, patches = vars(weight).get("lora", ("", []))
    return comfy.lora.calculate_weight(patches, torch.Tensor(values.reshape(weight.shape)), key)


class _Operations(comfy.ops.manual_cast):
    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, weights, prefix, *_):
            for name, _ in list(self.named_parameters()):
                setattr(self, name, torch.nn.Parameter(weights[prefix + name], requires_grad=False))

        def forward_comfy_cast_weights(self, x):
            if not isinstance(self.weight, Packed):
                return super().forward_comfy_cast_weights(x)
            return torch.nn.functional.linear(x, _unpacked(self.weight.to(x.device), x.dtype), self.bias)


class _Patcher(comfy.model_patcher.ModelPatcher):
    def patch_weight_to_device(self, key, device_to=None, inplace_update=False):
        weight = comfy.utils.get_attr(self.model, key)
        if "true_shape" in vars(weight):
            weight.lora = key, self.patches.get(key, [])
        else:
            super().patch_weight_to_device(key, device_to, inplace_update)

    def load(self, *args, **kwargs):
        super().load(*args, **kwargs | {"force_patch_weights": True})


def load_gguf(path):
    """Of a Q8_0 file."""
    weights = {}
    for stored in gguf.GGUFReader(path, "c").tensors:
        weight = weights[stored.name] = torch.from_numpy(stored.data)
        if stored.tensor_type.name == "Q8_0":
            weights[stored.name] = weight.as_subclass(Packed)
            weights[stored.name].true_shape = torch.Size(stored.shape[::-1].tolist())
    loaded = comfy.sd.load_diffusion_model_state_dict(weights, {"custom_operations": _Operations})
    for block in loaded.model.diffusion_model.single_blocks:  # as when ComfyUI assigns the file's tensors
        norm = block.norm.query_norm
        norm.weight = torch.nn.Parameter(norm.weight.data.as_subclass(Packed), requires_grad=False)
    return _Patcher(loaded.model, loaded.load_device, loaded.offload_device)


class _Placing(comfy.model_patcher.ModelPatcher):
    """It loads every layer where it sees fit, however much memory it is given."""

    def partially_load(self, device_to, extra_memory=0, force_patch_weights=False):
        self.unpatch_model(self.offload_device, self.model.current_weight_patches_uuid != self.patches_uuid)
        self.patch_model(load_weights=False)
        for *_, name, layer, weights in self._load_list():
            for weight in () if getattr(layer, "comfy_patched_weights", False) else weights:
                self.patch_weight_to_device(f"{name}.{weight}", device_to)
            layer.comfy_patched_weights = True
        self.model.current_weight_patches_uuid = self.patches_uuid


def placing_itself(model):
    return _Placing(model.model, model.load_device, model.offload_device)


def load_wrapped(path):
    """Its model keeps a function that names `safe_open`."""

    def gain():
        with safe_open(path, "pt") as file:
            return 1 / len(file.keys())

    weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    model = comfy.sd.load_diffusion_model_state_dict(weights, metadata=metadata)
    model.model.diffusion_model.head.register_forward_hook(lambda layer, inputs, output: output * (1 + gain()))
    model.cached_patcher_init = lambda path, **_: load_wrapped(path), (path,)
    return model
