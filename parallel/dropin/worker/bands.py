"""One rank's band of a VAE's plain call. The VAE's own code runs on a split tensor, whose rules exchange the halos.

An operation without a rule ends the call, for after a gather every rank would do all the work.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from types import SimpleNamespace
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ...common.aliases import Function
from ...common.errors import Trouble
from ...common.heap import paused_collector
from ...common.report import BY_SAMPLES
from ...common.swapping import swapped, wrapped
from ...context.split.attention import scaled_dot_product_attention
from ...context.split.halo import bands_of
from ...context.split.picture_attention import within_a_picture
from ...context.split.proof import SampleProof
from ...context.split.rows import Rows, joined
from ...context.split.tensor import Scope, Split, from_band, gathered, settled
from ...pool.seams import VAE_ATTENTION, Seam
from ...pool.worker.rank import Rank
from ..backend_flags import with_flags
from ..changes.writes import Description
from ..lending import opened
from ..messages import BandDone, RunBands
from . import free_memory, kernels
from .meeting import END, Meeting
from .model_store import ModelStore
from .received import ReceivedObjects, UnpackedCall
from .tiles import place_vae

_LAYERS_A_MEETING = 32
_MB = 2**20


def run_band(call: RunBands, rank: Rank, store: ModelStore) -> BandDone:
    team = rank.groups.team(call.layout)
    assert team, "the layout has all ranks"
    scope = Scope(team, scaled_dot_product_attention, refuses_gathers=True)
    meeting = Meeting(scope, team.host, rank, in_step=True)
    kernels.CHOICES.kernel = None  # the config's is for the diffusion model
    try:
        place_vae(call, rank, store)
        meeting.before(0)
        proved = store.opened[0].proved_bands
        size = store.opened[0].digest, call.method, tuple(call.source.shape), call.layout
        samples = scope.sample_proof = SampleProof(scope, 0) if team.agree([size not in proved])[0] else None
        with store.unpacked(call.pickled) as unpacked, with_flags(call.flags), _meeting_now_and_then(meeting):
            result = _run(call, store.opened[0].patcher.model, unpacked.rest, scope, rank.device)
            draws, has_other_writes = _draws(unpacked, store.received)
        if not store.opened[0].check_weights() or (has_other_writes and unpacked.has_foreign_code):
            raise Trouble("one of its patches keeps something from one call to the next", packs=())
        band, axis = _own_band(result, rank)
        meeting.before(END)
        if samples and samples.checked:
            proved.add(size)
    except Exception as error:
        return BandDone(rank.counts(0, 0), meeting.after(error))
    counts = replace(rank.counts(1, call.lengths[rank.number]), proved=BY_SAMPLES if size in proved else "")
    lent = None if band is None else store.lender.lend([band], call.is_near)[0]
    return BandDone(counts, band=lent, axis=axis, draws=draws)


def _run(call: RunBands, model: nn.Module, keywords: dict[str, Any], scope: Scope, device: torch.device) -> Tensor:
    """A method that is told a device brings its argument there by itself, a few frames at a time."""
    whole = opened(call.source, call.is_near).movedim(list(range(len(call.order))), call.order)
    first = [0, *accumulate(call.lengths)][scope.division.index]
    band = whole.narrow(call.axis, first, call.lengths[scope.division.index])
    band = band.to("cpu" if "device" in keywords else device, copy=True)
    source = from_band(band, rows_of(call.axis, call.lengths, scope), tuple(call.order), scope)
    if keywords.get("output_buffer"):
        shape, dtype = keywords["output_buffer"]
        keywords["output_buffer"] = _buffer(call, shape, dtype, scope)
    with on_split_tensors(model, scope, device):
        result = getattr(model, call.method)(source, **keywords)
    return keywords["output_buffer"] if result is None else result


def rows_of(axis: int, lengths: Sequence[int], scope: Scope) -> Rows:
    return Rows(axis, (sum(lengths),), joined(enumerate(lengths)), scope.division)


def _buffer(call: RunBands, shape: Sequence[int], dtype: torch.dtype, scope: Scope) -> Split:
    """In RAM, for the frames that a decoder has finished."""
    rows = rows_of(call.axis, [length * shape[call.axis] // sum(call.lengths) for length in call.lengths], scope)
    return from_band(torch.empty(rows.local_shape(shape), dtype=dtype), rows, tuple(range(len(shape))), scope)


@contextmanager
def on_split_tensors(model: nn.Module, scope: Scope, device: torch.device) -> Iterator[None]:
    """Within this, a VAE's attention gets plain tensors, and all ranks hear the same figures for memory."""
    module, attribute, sliced = VAE_ATTENTION
    total = -scope.team.agree([-int(management.get_total_memory(device)) // _MB])[0] * _MB
    with ExitStack() as stack:
        for layer in model.modules():
            kernel = vars(layer).get(attribute)
            if kernel and getattr(kernel, "__module__", "") == module:
                stack.enter_context(swapped(layer, attribute, partial(within_a_picture, partial(_alone, kernel))))
        if hasattr(sys.modules.get(module), sliced):
            stack.enter_context(wrapped(sys.modules[module], sliced, _with_more_keys_than_queries))
        stack.enter_context(Seam.WORKERS_TOTAL_MEMORY.wrapped(partial(_total_memory, total)))
        stack.enter_context(free_memory.agreeing(SimpleNamespace(scope=scope)))
        stack.enter_context(paused_collector())
        yield


def _alone(kernel: Function, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """It exchanges nothing, so it may go by this rank's own free memory."""
    with swapped(kernels.CHOICES, "in_kernel", True):
        return kernel(q, k, v)


def _with_more_keys_than_queries(sliced: Function, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """ComfyUI's sliced attention gives its result the size of the keys."""
    return sliced(q, *args, **kwargs)[:, :, : q.shape[1]]


def _total_memory(least: int, stock: Function, *args: Any, **kwargs: Any) -> Any:
    """A VAE may size its chunks of frames by this. ComfyUI's manager goes by the rank's own."""
    own = stock(*args, **kwargs)
    if sys._getframe(2).f_globals.get("__name__", "").startswith("comfy.model_"):
        return own
    return (least, *own[1:]) if isinstance(own, tuple) else least


@contextmanager
def _meeting_now_and_then(meeting: Meeting) -> Iterator[None]:
    layers = count(1)

    def before(layer: nn.Module, inputs: Any) -> None:
        number = next(layers)
        if number % _LAYERS_A_MEETING == 0:
            meeting.before(number)

    with register_module_forward_pre_hook(before):
        yield


def _draws(unpacked: UnpackedCall, received: ReceivedObjects) -> tuple[list[Description], bool]:
    """The generators' new states, and whether there are other writes. In ComfyUI's VAEs those last for one call."""
    writes = received.writes(unpacked)
    known = received.around.known
    draws = {key: change for key, change in writes.items() if key >= 0 and isinstance(known[key], torch.Generator)}
    return received.describe(unpacked, draws), len(writes) > len(draws)


def _own_band(result: Tensor, rank: Rank) -> tuple[Tensor | None, int]:
    """With its axis. A result that is not in bands comes whole from the first rank."""
    result = settled(result)
    if isinstance(result, Split) and bands_of(result.form.rows):
        return result.local.cpu(), result.form.rows.start
    whole = gathered(result)
    return whole.cpu() if rank.number == 0 else None, 0
