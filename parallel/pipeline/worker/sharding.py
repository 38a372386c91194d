"""Applies a plan to one model instance: hooks cut and gather streams, and take over the planned attentions.

The hooks do nothing outside `Sharding.running`, so a change of layout reloads nothing. Whatever could leave an
attention with only this rank's keys raises a RuntimeError.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...common.aliases import Function, Keywords, Positionals
from ...common.layout import split_tokens
from ...context.compiling import attention_operator
from ...context.exchange import Team
from ...context.kernels import Kernel, sdpa
from ..plan import Attend, Beside, Cut, Gather, Plan, Share
from .streams import Streams

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_streams: ContextVar[Streams | None] = ContextVar("streams", default=None)  # of the forward that is running
_plan: ContextVar[Plan] = ContextVar("plan")


def find_modules(model: nn.Module, pattern: str) -> list[nn.Module]:
    expression = re.escape(pattern).replace(r"\*", "[^.]+").replace(r"\-1", "[0-9]+")
    found = [module for name, module in model.named_modules() if re.fullmatch(expression, name)]
    listing = dict(model.named_modules()).get(pattern.partition(".*")[0])
    has_no_such_blocks = isinstance(listing, nn.ModuleList) and len(listing) == 0
    if not found and not has_no_such_blocks:
        raise RuntimeError(
            f"{type(model).__name__} has no layer {pattern}. Its version of diffusers may have renamed it"
        )
    return found[-1:] if pattern.endswith(".-1") else found


def argument_place(module: nn.Module, name: str) -> int:
    _, *names = inspect.signature(type(module).forward).parameters
    if name not in names:
        raise RuntimeError(f"{type(module).__name__} takes no {name}. Its version of diffusers may have renamed it")
    return names.index(name)


class Sharding:
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.plan = plan
        self.intercepting = False
        for number, rule in enumerate(plan):
            for module in find_modules(model, rule.module):
                if isinstance(rule, Attend):
                    module.forward = self._intercepted(module.forward, number, rule.unless)
                elif isinstance(rule, Beside):
                    _put_off(module.get_submodule(rule.linear), module.get_submodule(rule.activation))
                elif isinstance(rule, Share):
                    for linear in filter(None, (getattr(module, name, None) for name in rule.linears)):
                        _share(linear)
                elif isinstance(rule, Gather):
                    module.register_forward_hook(partial(_gather, rule))
                elif isinstance(rule.what, int):
                    module.register_forward_hook(partial(_cut_output, rule, rule.what))
                else:
                    hook = partial(_cut_argument, rule, rule.what, argument_place(module, rule.what))
                    module.register_forward_pre_hook(hook, with_kwargs=True)

    @contextmanager
    def running(self, team: Team, kernel: Kernel) -> Iterator[None]:
        """Turns the hooks on for one forward."""
        self.intercepting = team.context.size > 1 or kernel is not sdpa
        _plan.set(self.plan)
        _streams.set(Streams(team, kernel) if self.intercepting else None)
        try:
            yield
        finally:
            self.intercepting = False
            _streams.set(None)

    def _intercepted(
        self, forward: Callable[Parameters, Result], rule: int, unless: str
    ) -> Callable[Parameters, Result]:
        def intercepted(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if not self.intercepting or kwargs.get(unless):
                return forward(*args, **kwargs)
            mode = _Intercept(rule)
            with mode:
                out = forward(*args, **kwargs)
            if mode.calls != 1:
                raise RuntimeError(f"{self.plan[rule]} called SDPA {mode.calls} times, so it saw only this rank's keys")
            return out

        return intercepted


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rule: int) -> Tensor:
    streams = _streams.get()
    attend = _plan.get()[rule]
    assert streams and isinstance(attend, Attend)
    return streams.attend(attend, q, k, v, mask, scale)


_attend_op = attention_operator("lockstep::attend", _attend)


class _Intercept(TorchFunctionMode):
    def __init__(self, rule: int) -> None:
        super().__init__()
        self.rule = rule
        self.calls = 0

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Positionals = (), kwargs: Keywords | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Takes the arguments of torch's own."""
        self.calls += 1
        if is_causal or dropout_p:
            raise RuntimeError("an attention that is causal or has dropout cannot be spread over several ranks")
        if enable_gqa and key.shape[1] != query.shape[1]:
            group = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(group, 1)
            value = value.repeat_interleave(group, 1)
        attend = _attend_op if torch.compiler.is_compiling() else _attend
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return attend(query, key, value, attn_mask, scale, self.rule).transpose(1, 2)


def _put_off(linear: nn.Module, activation: nn.Module) -> None:
    """Defers two layers: they run on no tokens at first, and their output is filled in during the exchange."""
    given: list[tuple[Streams, Tensor]] = []

    def skip(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        streams = None if torch.compiler.is_compiling() else _streams.get()
        if streams is None or streams.team.context.size == 1:
            return None
        (x,) = args
        given.append((streams, x))
        return (x[:, :0],)

    def promise(module: nn.Module, args: tuple[Tensor], out: Tensor) -> None:
        if torch.compiler.is_compiling() or not given:
            return
        streams, x = given.pop()
        streams.put_off.append(lambda: out.set_(activation.forward(linear.forward(x))))

    linear.register_forward_pre_hook(skip)
    activation.register_forward_hook(promise)


def _share(linear: nn.Module) -> None:
    given: list[tuple[Team, list[int]]] = []

    def cut(module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        streams = None if torch.compiler.is_compiling() else _streams.get()
        if streams is None or not streams.team.layout.share_context or args[0].shape[1] < streams.team.context.size:
            return None
        sizes = split_tokens(args[0].shape[1], streams.team.shares)
        given.append((streams.team, sizes))
        return (args[0].split(sizes, 1)[streams.team.context.index],)

    def gather(module: nn.Module, args: tuple[Tensor], out: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not given:
            return out
        team, sizes = given.pop()
        return team.context.gather(out, 1, sizes)

    linear.register_forward_pre_hook(cut)
    linear.register_forward_hook(gather)


def _cut_argument(
    rule: Cut, name: str, place: int, module: nn.Module, args: Positionals, kwargs: Keywords
) -> tuple[Positionals, Keywords]:
    streams = _streams.get()
    if streams and place < len(args):
        return _cut_item(streams, rule, args, place), kwargs
    if streams and name in kwargs:
        return args, kwargs | {name: streams.cut(rule, kwargs[name])}
    return args, kwargs


def _cut_output(rule: Cut, place: int, module: nn.Module, args: Positionals, out: Positionals) -> Positionals:
    streams = _streams.get()
    return _cut_item(streams, rule, out, place) if streams else out


def _cut_item(streams: Streams, rule: Cut, values: Positionals, place: int) -> Positionals:
    return *values[:place], streams.cut(rule, values[place]), *values[place + 1 :]


def _gather(rule: Gather, module: nn.Module, args: Positionals, out: Tensor) -> Tensor:
    streams = _streams.get()
    return streams.team.context.gather(out, 1, streams.sizes[rule.stream]) if streams else out
