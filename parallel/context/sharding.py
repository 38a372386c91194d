"""Applies a plan to one model instance: hooks cut and gather streams, and take over the planned attentions.

The hooks do nothing outside `Sharding.running`, so a change of layout reloads nothing. A stream with fewer tokens
than there are shards stays whole on every rank; the first shard owns it, and the other copies are never read.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..common.layout import split_tokens
from .attention import Attention
from .exchange import Team
from .kernels import MASKED, Kernel, sdpa
from .plan import Attend, Beside, Cut, Gather, Plan


def find_modules(model: nn.Module, pattern: str) -> list[nn.Module]:
    expression = re.escape(pattern).replace(r"\*", "[^.]+").replace(r"\-1", "[0-9]+")
    found = [module for name, module in model.named_modules() if re.fullmatch(expression, name)]
    return found[-1:] if pattern.endswith(".-1") else found


def argument_place(module: nn.Module, name: str) -> int:
    return list(inspect.signature(type(module).forward).parameters).index(name) - 1


@dataclass
class _Forward:
    """What one forward has learnt about its streams. Nothing is kept from one forward to the next."""

    plan: Plan
    team: Team
    kernel: Kernel
    sizes: dict[str, list[int]] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)
    biases: dict[tuple[str, ...], Tensor] = field(default_factory=dict)
    put_off: list[Callable[[], Any]] = field(default_factory=list)

    def catch_up(self) -> None:
        while self.put_off:
            self.put_off.pop()()

    def cut(self, rule: Cut, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self.cut(rule, item) for item in value)
        if value is None or value.ndim <= rule.dim:
            return value
        length, index = value.shape[rule.dim], self.team.context.index
        if rule.stream not in self.sizes:
            self.sizes[rule.stream] = split_tokens(length, self.team.shares)
        sizes = self.sizes[rule.stream]
        if sum(sizes) != length:
            raise RuntimeError(f"{rule} has {length} tokens, but its stream has {sum(sizes)}")
        if rule.mask:
            self.masks[rule.stream] = value
        return value.narrow(rule.dim, sum(sizes[:index]), sizes[index]) if sizes[index] else value

    def attend(self, rule: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if self.team.context.size == 1:
            return self.kernel(q, k, v, mask, scale, False)[0].transpose(1, 2).contiguous()
        streams, index = [self.sizes[name] for name in rule.streams], self.team.context.index
        bias = None if mask is None else self._bias(rule, q)
        attention = Attention(self.team, self.kernel, [sum(shard) for shard in zip(*streams, strict=True)], bias, scale)
        held, owned = [sizes[index] or sum(sizes) for sizes in streams], [sizes[index] for sizes in streams]
        if k.shape[2] != sum(held):
            raise RuntimeError(f"{rule} got {k.shape[2]} keys, but this rank holds {held} tokens")
        if held == owned:
            return attention.whole_queries(q, k, v) if rule.whole_queries else attention.sharded(q, k, v, self.catch_up)

        def own(x: Tensor) -> Tensor:
            return torch.cat([part[:, :, :n] for part, n in zip(x.split(held, 2), owned, strict=True)], 2)

        if rule.whole_queries:
            return attention.whole_queries(q, own(k), own(v))
        parts = zip(attention.sharded(own(q), own(k), own(v), self.catch_up).split(owned, 1), held, strict=True)
        return torch.cat([F.pad(part, (0, 0, 0, 0, 0, n - part.shape[1])) for part, n in parts], 1)

    def _bias(self, rule: Attend, q: Tensor) -> Tensor:
        """The key mask in the order in which attention meets the keys: shard by shard, and stream by stream in each."""
        if not self.masks.keys() & set(rule.streams):
            raise RuntimeError(f"{rule} got a mask that the plan does not know")
        if rule.streams not in self.biases:
            streams = []
            for name in rule.streams:
                keep = self.masks.get(name, q.new_ones(len(q), sum(self.sizes[name]), dtype=torch.bool))
                streams.append(keep.split(self.sizes[name], 1))
            keep = torch.cat([part for shard in zip(*streams, strict=True) for part in shard], 1)
            self.biases[rule.streams] = torch.where(keep, 0.0, MASKED).to(q.dtype)[:, None, None]
        return self.biases[rule.streams]


_forward: ContextVar[_Forward | None] = ContextVar("forward", default=None)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rule: int) -> Tensor:
    forward: Any = _forward.get()
    return forward.attend(forward.plan[rule], q, k, v, mask, scale)


# To a compiled block this is one opaque operator that reads the layout when it runs, so no graph can hold a stale one.
_attend_op = torch.library.custom_op("lockstep::attend", _attend, mutates_args=())
_attend_op.register_fake(lambda q, k, v, mask, scale, rule: q.new_empty(q.transpose(1, 2).shape))


class _Intercept(TorchFunctionMode):
    def __init__(self, rule: int) -> None:
        super().__init__()
        self.rule, self.calls = rule, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        q, k, v, mask = (kwargs[name] for name in ("query", "key", "value", "attn_mask"))
        attend = _attend_op if torch.compiler.is_compiling() else _attend
        return attend(q, k, v, mask, kwargs["scale"] or q.shape[-1] ** -0.5, self.rule).transpose(1, 2)


class Sharding:
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.plan, self.intercepting = plan, False
        for index, rule in enumerate(plan):
            for module in find_modules(model, rule.module):
                if isinstance(rule, Attend):
                    module.forward = self._intercepted(module.forward, index, rule.unless)
                elif isinstance(rule, Beside):
                    _put_off(module.get_submodule(rule.linear), module.get_submodule(rule.activation))
                elif isinstance(rule, Gather):
                    module.register_forward_hook(partial(_gather, rule))
                elif isinstance(rule.what, int):
                    module.register_forward_hook(partial(_cut_output, rule, rule.what))
                else:
                    hook = partial(_cut_argument, rule, argument_place(module, rule.what))
                    module.register_forward_pre_hook(hook, with_kwargs=True)

    @contextmanager
    def running(self, team: Team, kernel: Kernel) -> Iterator[None]:
        """Surrounds one forward."""
        self.intercepting = team.context.size > 1 or kernel is not sdpa
        token = _forward.set(_Forward(self.plan, team, kernel) if self.intercepting else None)
        try:
            yield
        finally:
            self.intercepting = False
            _forward.reset(token)

    def _intercepted(self, forward: Callable[..., Any], rule: int, unless: str) -> Callable[..., Any]:
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if not self.intercepting or kwargs.get(unless):
                return forward(*args, **kwargs)
            mode = _Intercept(rule)
            with mode:
                out = forward(*args, **kwargs)
            if mode.calls != 1:
                raise RuntimeError(f"{self.plan[rule]} called SDPA {mode.calls} times, so it saw only this rank's keys")
            return out

        return intercepted


def _put_off(linear: nn.Module, activation: nn.Module) -> None:
    """The two run on no tokens at first, and their empty output takes on the real one during the exchange."""
    given: list[Tensor] = []

    def skip(module: nn.Module, args: Any) -> Any:
        forward = None if torch.compiler.is_compiling() else _forward.get()
        if forward is None or forward.team.context.size == 1:
            return None
        given.append(args[0])
        return (args[0][:, :0],)

    def promise(module: nn.Module, args: Any, out: Tensor) -> None:
        if torch.compiler.is_compiling() or not given:
            return
        forward: Any = _forward.get()
        x = given.pop()
        forward.put_off.append(lambda: out.set_(activation.forward(linear.forward(x))))

    linear.register_forward_pre_hook(skip)
    activation.register_forward_hook(promise)


def _cut_argument(rule: Cut, place: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if (forward := _forward.get()) is None:
        return None
    if place < len(args):
        return (*args[:place], forward.cut(rule, args[place]), *args[place + 1 :]), kwargs
    return args, {name: forward.cut(rule, value) if name == rule.what else value for name, value in kwargs.items()}


def _cut_output(rule: Cut, place: int, module: nn.Module, args: Any, out: Any) -> Any:
    if (forward := _forward.get()) is None:
        return None
    return (*out[:place], forward.cut(rule, out[place]), *out[place + 1 :])


def _gather(rule: Gather, module: nn.Module, args: Any, out: Tensor) -> Tensor | None:
    if (forward := _forward.get()) is None:
        return None
    return forward.team.context.gather(out, 1, forward.sizes[rule.stream])
