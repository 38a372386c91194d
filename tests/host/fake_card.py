"""A CUDA card that is not there. Its tensors have shapes and no values, and those on the host stay real.

It counts live bytes and the times that the host waits for it. An operation that mixes devices raises.
"""

import weakref
from contextlib import contextmanager

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
_READING = (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default)
_COMPARING = (aten.equal.default, aten.allclose.default)
_CONVOLVING = (aten.conv2d.default, aten.conv3d.default, aten.convolution.default)


def _as_from_cudnn(result, *operands):
    """It gives channels last if an operand has that. With no card to ask about bf16, torch assumes another kernel."""
    layouts = {suggest_memory_format(operand) for operand in operands} - {torch.contiguous_format}
    return torch.empty_like(result, memory_format=layouts.pop()) if layouts else result


class FakeCard(FakeTensorMode):
    """Every value on it reads as 1, and so all comparisons find their tensors equal."""

    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.sizes, self.live, self.peak, self.syncs = {}, 0, 0, 0
        self._inside = False  # of an operation, whose own steps a real kernel would not take

    @contextmanager
    def watching(self):
        """Gives a dict that then gets the bytes that were added at the peak, and the number of waits."""
        found, before = {}, self.live
        self.peak, self.syncs = before, 0
        yield found
        found |= {"bytes": self.peak - before, "syncs": self.syncs}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._inside or func.namespace == "prim" or any(kind.__name__ == "Split" for kind in types):
            return super().__torch_dispatch__(func, types, args, kwargs)
        leaves = tree_leaves([args, kwargs])
        if FakeTensor not in types and not any(type(x) is torch.device and x.type == "cuda" for x in leaves):
            return func(*args, **kwargs)
        self._inside = True
        try:
            result = self._on_card(func, types, args, kwargs)
        finally:
            self._inside = False
        if isinstance(result, FakeTensor) and result.device.type == "cpu":
            self.syncs += 1
            return torch.ones(result.shape, dtype=result.dtype)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == "cuda":
                self._note(tensor.untyped_storage())
        return result

    def may_turn_const(self, tensor):
        return False

    def _faked(self, tensor):
        """A copy from RAM that is not pinned waits for the card too."""
        if isinstance(tensor, FakeTensor):
            return tensor
        self.syncs += bool(tensor.ndim)
        return FakeTensor(self, torch.empty_like(tensor, device="meta"), tensor.device)

    def _on_card(self, func, types, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, self._faked, (args, kwargs))
        if func in _READING or func in _COMPARING:
            self.syncs += 1
            return torch.ones((), dtype=args[0].dtype).item() if func in _READING[:2] else True
        if func is aten.scaled_dot_product_attention.default:  # a card takes a fused kernel
            func, args, kwargs = aten._scaled_dot_product_efficient_attention.default, (*args[:3], None, False), {}
            return super().__torch_dispatch__(func, types, args, kwargs)[0]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return _as_from_cudnn(result, *args[:2]) if func in _CONVOLVING else result

    def _note(self, storage):
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key):
        self.live -= self.sizes.pop(key)
