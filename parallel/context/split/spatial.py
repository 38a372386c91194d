"""Rules for operations that look at neighbouring positions: convolutions, pooling, padding and resampling.

They work on a tensor in bands (halo.py). A row of the result belongs to the owner of the row at the middle of its
window. So a padding followed by a convolution leaves the bands as they were, and cuts that suit the strides stay put.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .halo import Halo, RowsAtHand, bands_of, overlap, spans_between, with_bands
from .rows import Rows
from .rules import Answer, OnPart, Operand, Operation, Rule, Values, Way, first_alone

# A band that is this many times the size of the weight is not copied to put its halo around it. Its edges get a
# convolution of their own, and the rest is computed while the halo travels.
_LARGE = 4


@dataclass(frozen=True)
class _Window:
    """Along the axis that is cut."""

    extent: int
    stride: int
    padding: int

    def read_for(self, results: range) -> range:
        """The rows that those rows of the result are made from. Any past the tensor's edges are padding."""
        if not results:
            return range(0)
        first = results.start * self.stride - self.padding
        return range(first, first + (len(results) - 1) * self.stride + self.extent)

    def results_of(self, bands: Sequence[range], count: int) -> list[range]:
        """Each member's band of a result that has `count` rows."""
        middle = (self.extent - 1) // 2 - self.padding
        middles = [min(max(row * self.stride + middle, 0), bands[-1].stop - 1) for row in range(count)]
        return _following(bands, middles)

    def run_alone(self, band: range) -> range:
        """The rows that come of taking the band for a whole tensor. Empty if that would be out of step."""
        if not band or band.start % self.stride:
            return range(0)
        first = band.start // self.stride
        return range(first, first + (len(band) + 2 * self.padding - self.extent) // self.stride + 1)

    def inside(self, band: range, length: int) -> range:
        """Those of `run_alone` that are right, for they read no other band."""
        rows = self.run_alone(band)
        first = math.ceil((band.start + self.padding) / self.stride) if band.start else 0
        last = (band.stop + self.padding - self.extent) // self.stride + 1 if band.stop < length else rows.stop
        return overlap(rows, range(first, last))


def _following(bands: Sequence[range], sources: Sequence[int]) -> list[range]:
    """The bands of a result whose rows go with those rows of the operand, which are in order."""
    return spans_between([0, *(bisect.bisect_left(sources, band.stop) for band in bands)])


def _along(setting: int | Sequence[int], place: int) -> int:
    """A setting such as a stride may be given once for all dimensions."""
    if isinstance(setting, int):
        return setting
    return setting[place if len(setting) > 1 else 0]


def _laid_out_like(result: Tensor, *operands: Operand) -> Tensor:
    """Channels last if any of the operands is, as real kernels have it and meta kernels do not."""
    for operand in operands:
        layout = suggest_memory_format(operand.meta)
        if layout != torch.contiguous_format:
            return torch.empty_like(result, memory_format=layout)
    return result


def laid_out_as_on_its_device(call: Operation) -> Tensor:
    """The result of an operation whose kernel keeps channels last on a CPU, and not on a card."""
    x = call.operands[0]
    return _laid_out_like(call.results[0], x) if x.device.type == "cpu" else call.results[0]


def _spatial(rule: Callable[[Operation, Rows, list[range], int], Answer], count: Callable[[Operation], int]) -> Rule:
    """`count` tells how many of the last dimensions an operation works along. The rule gets the cut one's place."""

    def checked(call: Operation) -> Answer:
        x, *others = call.operands
        if x.rows is None or any(other.rows for other in others) or not call.results[0].numel():
            return None
        first = len(x.shape) - count(call)
        if x.rows.stop <= first - 1:  # by the batch
            return first_alone(call, x.rows)
        bands = bands_of(x.rows)
        if bands is None or x.rows.start < first:
            return None
        return rule(call, x.rows, bands, x.rows.start - first)

    return checked


def _convolution(call: Operation, rows: Rows, bands: list[range], place: int) -> Answer:
    if call.argument("transposed"):
        return None
    x, weight, *_ = call.operands
    paddings = [_along(call.argument("padding"), other) for other in range(len(weight.shape) - 2)]
    extent = (weight.shape[2 + place] - 1) * _along(call.argument("dilation"), place) + 1
    window = _Window(extent, _along(call.argument("stride"), place), paddings[place])
    paddings[place] = 0
    is_large = math.prod(rows.local_shape(x.shape)) > _LARGE * weight.meta.numel()
    result = _laid_out_like(call.results[0], x, weight)
    on_part = partial(_by_onednn, call) if _takes_onednn(call) else call.on_part
    return _by_windows(call, rows, bands, window, on_part(), on_part(padding=paddings), result, is_large)


def _takes_onednn(call: Operation) -> bool:
    """Whether a CPU would for the whole tensor. For a band, which is smaller, torch might choose a far slower way."""
    x, weight, *_ = call.operands
    if x.device.type != "cpu":
        return False
    whole, kernel = (torch.empty((), dtype=each.meta.dtype).expand(each.shape) for each in (x, weight))
    return str(torch._C._select_conv_backend(whole, kernel, None, *call.values[3:])).endswith(".Mkldnn")


def _by_onednn(call: Operation, padding: list[int] | None = None) -> OnPart:
    sides = range(len(call.operands[0].shape) - 2)
    settings = padding or call.argument("padding"), call.argument("stride"), call.argument("dilation")
    each_side = [[_along(setting, place) for place in sides] for setting in settings]
    return lambda part, values: torch.ops.aten.mkldnn_convolution(part, values[1], values[2], *each_side, values[-1])


def _pooling(call: Operation, rows: Rows, bands: list[range], place: int) -> Answer:
    if _along(call.argument("padding"), place) or call.argument("ceil_mode"):
        return None
    size = _along(call.argument("kernel_size"), place)
    extent = (size - 1) * _along(call.argument("dilation") or 1, place) + 1
    window = _Window(extent, _along(call.argument("stride") or size, place), 0)
    return _by_windows(call, rows, bands, window, call.on_part(), call.on_part(), call.results[0], is_large=True)


def _by_windows(
    call: Operation,
    rows: Rows,
    bands: list[range],
    window: _Window,
    as_it_is: OnPart,
    unpadded: OnPart,
    result: Tensor,
    is_large: bool,
) -> Way:
    """`unpadded` is the operation without its padding along the axis that is cut."""
    axis = rows.start
    results = window.results_of(bands, result.shape[axis])
    halo = Halo(call.operands[0].meta, rows, [[window.read_for(band)] for band in results])
    band = bands[rows.division.index]
    mine = results[rows.division.index]
    alone = window.run_alone(band)
    inside = overlap(mine, window.inside(band, rows.tokens[0]))
    edges = [edge for edge in (range(mine.start, inside.start), range(inside.stop, mine.stop)) if edge]
    result_rows = with_bands(rows, results)
    order = result.dim_order()

    def in_one_piece(values: Values) -> Tensor:
        x = values[0]
        at_hand = halo.start(x.local, x.scope.team.context)()
        if not mine:
            return x.local.new_empty(result_rows.local_shape(result.shape))
        return unpadded(at_hand.take(window.read_for(mine)), values)

    def edges_last(values: Values) -> Tensor:
        x = values[0]
        arrival = halo.start(x.local, x.scope.team.context)
        own = as_it_is(x.local, values)
        at_hand = arrival()
        mended = [(edge, unpadded(at_hand.take(window.read_for(edge)), values)) for edge in edges]
        if alone != mine:
            kept = own.narrow(axis, inside.start - alone.start, len(inside))
            return RowsAtHand(result_rows, order, [(inside, kept), *mended]).take(mine)
        for edge, right in mended:
            own.narrow(axis, edge.start - mine.start, len(edge)).copy_(right)
        return own

    run = edges_last if inside and (is_large or not edges) else in_one_piece
    return Way(run, [result_rows], results=[result], crosses=True)


def _padding(call: Operation, rows: Rows, bands: list[range], _: int) -> Answer:
    """The rows that are added go to the owners of the first row and the last."""
    amounts = list(call.argument("pad"))
    place = 2 * (len(call.operands[0].shape) - 1 - rows.start)
    before, after = amounts[place : place + 2]
    if min(amounts) < 0:
        return None
    length = rows.tokens[0]
    mode = call.argument("mode") or "constant"
    sources = _padded_rows(length, before, after, mode)
    results = _following(bands, _padded_rows(length, before, after, "replicate"))
    result = laid_out_as_on_its_device(call)
    result_rows = with_bands(rows, results)
    band = bands[rows.division.index]
    mine = results[rows.division.index]

    def padded_by(first: int, last: int) -> OnPart:
        return call.on_part(pad=[*amounts[:place], first, last, *amounts[place + 2 :]])

    wanted = [_runs_of(sources[own.start : own.stop]) for own in results]
    halo = Halo(call.operands[0].meta, rows, [_runs_of(sorted(set(sources[own.start : own.stop]))) for own in results])
    at_the_edges = padded_by(before if band.start == 0 else 0, after if band.stop == length else 0)
    across = padded_by(0, 0)

    def run(values: Values) -> Tensor:
        x = values[0]
        at_hand = halo.start(x.local, x.scope.team.context)()
        if not mine:
            return x.local.new_empty(result_rows.local_shape(result.shape))
        if halo.is_needed:
            return across(at_hand.take(*wanted[rows.division.index]), values)
        return at_the_edges(x.local, values)

    return Way(run, [result_rows], results=[result], crosses=bool(before or after))


def _padded_rows(length: int, before: int, after: int, mode: str) -> list[int]:
    """For each row of the result, the row that it is made from. A constant needs none, so the nearest will do."""
    numbers = range(-before, length + after)
    if mode == "circular":
        return [number % length for number in numbers]
    if mode == "reflect":
        return [length - 1 - abs(length - 1 - abs(number)) for number in numbers]
    return [min(max(number, 0), length - 1) for number in numbers]


def _runs_of(numbers: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs


def _shuffling(call: Operation) -> Answer:
    """Pixel shuffle and its reverse, where each rank's result is whole rows."""
    (x,) = call.operands
    rows = x.rows
    assert rows is not None
    height = len(x.shape) - 2
    if rows.stop >= height:  # the cut is not by the batch
        bands = bands_of(rows)
        old = rows.tokens[0]
        new = call.results[0].shape[rows.start]
        if bands is None or rows.start < height or not new or any(band.stop * new % old for band in bands):
            return None
        rows = with_bands(rows, spans_between([0, *(band.stop * new // old for band in bands)]))
    shuffle = call.on_part()

    def run(values: Values) -> Tensor:
        local = values[0].local
        if local.ndim > 4:  # a thin part may pass for channels last, which the kernel takes only in four dimensions
            local = local.reshape(-1).view(local.shape)
        return shuffle(local, values)

    return Way(run, [rows])


def _nearest(call: Operation, rows: Rows, bands: list[range], place: int) -> Answer:
    """Each row of the result stays with the row that it is a copy of."""
    if call.op._overloadname != "vec":
        return None
    (result,) = call.results
    sources = _copied_rows(call, rows, place)
    results = _following(bands, sources)
    band = bands[rows.division.index]
    mine = results[rows.division.index]
    result_rows = with_bands(rows, results)
    sizes = list(result_rows.local_shape(result.shape)[2:])
    factors = call.argument("scale_factors")
    picks = [source - band.start for source in sources[mine.start : mine.stop]]
    times = len(mine) // max(1, len(band))
    is_even = times > 0 and picks == [row // times for row in range(times * len(band))]
    if factors:  # they place the other dimensions' copies a little otherwise than sizes do
        factor = float(times) if is_even else 1.0
        resample = call.on_part(scale_factors=[*factors[:place], factor, *factors[place + 1 :]])
    else:
        resample = call.on_part(output_size=sizes)

    def run(values: Values) -> Tensor:
        local = values[0].local
        if not is_even:
            local = local.index_select(rows.start, torch.tensor(picks).to(local.device, non_blocking=True))
        return resample(local, values)

    return Way(run, [result_rows])


def _copied_rows(call: Operation, rows: Rows, place: int) -> list[int]:
    """Asks the operation itself, with a thin tensor whose values are the numbers of its rows."""

    def thin(setting: Sequence[float] | None) -> list[float] | None:
        return [value if other == place else 1 for other, value in enumerate(setting)] if setting else None

    shape = [size if dim == rows.start else 1 for dim, size in enumerate(call.operands[0].shape)]
    with torch.utils._python_dispatch._disable_current_modes():
        numbers = torch.arange(rows.tokens[0], dtype=torch.float32, device="cpu").view(shape)
        copies = call.op(numbers, thin(call.argument("output_size")), thin(call.argument("scale_factors")))
        return copies.flatten().long().tolist()


def _by_name(call: Operation) -> int:
    """As in `avg_pool2d`."""
    return int(call.op._schema.name[-2])


RULES: dict[Rule, str] = {
    _spatial(_convolution, lambda call: len(call.operands[1].shape) - 2): "convolution cudnn_convolution",
    _spatial(_pooling, _by_name): "avg_pool2d avg_pool3d max_pool2d max_pool3d",
    _spatial(_padding, lambda call: len(call.argument("pad")) // 2): "constant_pad_nd pad",
    _shuffling: "pixel_shuffle pixel_unshuffle",
    _spatial(_nearest, _by_name): """upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
        _upsample_nearest_exact3d""",
    _spatial(lambda *_: None, _by_name): "adaptive_avg_pool2d upsample_bicubic2d upsample_bilinear2d",  # by the batch
}
