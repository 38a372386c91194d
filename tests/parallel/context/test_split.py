"""Random chains of operations on split tensors, against the same chains on plain tensors. Ranks are threads here."""

import random
from functools import partial

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfyui_lockstep.parallel.context.split.halo import spans_between, with_bands
from comfyui_lockstep.parallel.context.split.rows import Rows
from comfyui_lockstep.parallel.context.split.tensor import NeedsMemory, Split, cut, from_band, gathered
from thread_ranks import on_ranks


class Chain:
    """Draws operations from a seed and from shapes alone, so that the plain and the split run draw the same."""

    def __init__(self, seed, split):
        self.random, self.split = random.Random(seed), split
        self.generator = torch.Generator().manual_seed(seed)
        self.history = []

    def whole(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def fresh(self, shape):
        start = self.random.randrange(len(shape))
        return self.split(self.whole(*shape), start, self.random.randint(start + 1, len(shape)))

    def dim(self, x):
        return self.random.randrange(-x.ndim, x.ndim)

    def partner(self, x):
        """Broadcasts to x: whole, split alike, or split another way."""
        shape = [self.random.choice([1, size, size]) for size in x.shape][self.random.randrange(x.ndim) :]
        return self.random.choice([lambda: self.whole(*shape), lambda: x.sin(), lambda: self.fresh(shape)])()

    def shape_like(self, x):
        shape, left = [], x.numel()
        while left > 1 and len(shape) < 4:
            shape.append(self.random.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= shape[-1]
        return [*shape, left]

    def sliced(self, x):
        dim = self.dim(x) % x.ndim
        size = x.shape[dim]
        part = slice(self.random.randint(-size, size - 1), self.random.choice([None, None, -1, size // 2 + 1]))
        return x[(slice(None),) * dim + (part,)]

    def joined(self, x):
        dim = self.dim(x)
        shape = list(x.shape)
        shape[dim] = self.random.randint(1, 3)
        others = [x.cos(), self.whole(*shape), self.fresh(shape)]
        return torch.cat(self.random.sample([x, *self.random.sample(others, 2)], 3), dim)

    def assigned(self, x):
        part = self.sliced(x)
        if part.numel():
            part[...] = self.random.choice([lambda: 2.0, lambda: self.partner(part)])()
        return x

    def into_whole(self, x):
        return self.whole(*x.shape).add_(x)

    def step(self, x):
        pick, dim = self.random.choice, self.dim(x)
        operations = {
            "reshape": lambda: x.reshape(self.shape_like(x)),
            "flatten": lambda: x.flatten(dim),
            "unsqueeze": lambda: x.unsqueeze(dim),
            "squeeze": lambda: x.squeeze(dim),
            "permute": lambda: x.permute(self.random.sample(range(x.ndim), x.ndim)),
            "transpose": lambda: x.transpose(dim, self.dim(x)),
            "movedim": lambda: x.movedim(dim, self.dim(x)),
            "slice": lambda: self.sliced(x),
            "select": lambda: x.select(dim, -1),
            "chunk": lambda: pick(x.chunk(3, dim)),
            "split": lambda: pick(x.split([1, x.shape[dim] - 1], dim)),
            "unbind": lambda: pick(x.unbind(dim)),
            "expand": lambda: x.unsqueeze(0).expand(2, *x.shape) * 1,
            "repeat": lambda: x.repeat([pick([1, 1, 2]) for _ in range(x.ndim)]),
            "repeat_interleave": lambda: x.repeat_interleave(2, dim),
            "contiguous": lambda: x.contiguous(),
            "cast": lambda: x.to(torch.float64).to(torch.complex128).real.clone(),
            "cat": lambda: self.joined(x),
            "stack": lambda: torch.stack([x, pick([x.cos(), self.whole(*x.shape)])], dim),
            "add": lambda: pick([lambda y: x + y, lambda y: y - x])(self.partner(x)),
            "addcmul": lambda: torch.addcmul(self.partner(x), x, self.partner(x)),
            "where": lambda: torch.where(self.partner(x) > 0.3, x, 1.0),
            "sum": lambda: x.sum(dim, keepdim=pick([True, False])),
            "norm": lambda: x.norm(dim=dim, keepdim=True),
            "mean": lambda: x.mean(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))),
            "amax": lambda: pick([x.amax, x.amin])(dim, keepdim=pick([True, False])),
            "var": lambda: pick(torch.var_mean(x, dim, correction=0)),
            "softmax": lambda: x.softmax(dim),
            "layer_norm": lambda: F.layer_norm(x, x.shape[-1:], eps=0.1),
            "linear": lambda: F.linear(x, self.whole(3, x.shape[-1]), self.whole(3)),
            "matmul": lambda: x @ pick([self.whole, lambda *s: self.fresh(s)])(*x.shape[:-2], x.shape[-1], 2),
            "pad": lambda: F.pad(x, (1, 0)),
            "add_": lambda: x.add_(self.partner(x)),
            "mul_": lambda: x.mul_(0.5),
            "assign": lambda: self.assigned(x),
            "into_whole": lambda: self.into_whole(x),
            # These have no rule: two views, a write and a read.
            "every_other": lambda: x[..., ::2],
            "diagonal": lambda: x.diagonal(0, 0, -1) if x.ndim > 1 else x,
            "index_fill_": lambda: x.index_fill_(dim, torch.tensor([0]), 0.25),
            "logsumexp": lambda: x.logcumsumexp(dim),
        }
        name = pick(list(operations))
        self.history.append(name)
        return operations[name]()

    def run(self):
        """All the tensors made on the way, read at the end, so that a lost write shows in every view."""
        tensors = [self.fresh([self.random.choice([1, 2, 3, 4, 6, 7]) for _ in range(self.random.randint(2, 4))])]
        for _ in range(12):
            result = self.step(self.random.choice(tensors[-3:]))
            if result.ndim and 0 < result.numel() < 5000:
                tensors.append(result)
        return tensors


@pytest.mark.parametrize("shares", [(1, 1), (1, 1, 1), (3, 1, 2, 1, 1)], ids=str)
def test_random_chains_match_plain_tensors(shares):
    still_split = empty_shards = 0
    for seed in range(1000 * len(shares), 1000 * len(shares) + 160):
        plain = Chain(seed, lambda x, start, stop: x)
        expected = plain.run()

        def run(scope, seed=seed):
            tensors = Chain(seed, lambda x, start, stop: cut(x, start, stop, scope)).run()
            return [gathered(x) for x in tensors], [x.local.numel() for x in tensors if isinstance(x, Split)]

        for found, held in on_ranks(shares, run):
            torch.testing.assert_close(found, expected, msg=lambda text: f"{seed} {plain.history}: {text}")  # noqa: B023
            still_split += len(held)
            empty_shards += held.count(0)
    assert still_split > 160 * len(shares) * 4, "most chains must test the rules, and not the gather"
    assert empty_shards > 100


class PictureChain(Chain):
    """What a VAE or a UNet does to [batch, channels, ...], cut along one side into bands of any length, also none."""

    def picture(self):
        sides = [self.random.choice([1, 2, 3, 5, 8, 13]) for _ in range(self.random.randint(2, 3))]
        x = self.whole(self.random.randint(1, 2), 4, *sides)
        if self.random.random() < 0.5:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        return self.split(x, self.random.randrange(2, x.ndim), self.random.random())

    def each_side(self, x, *choices):
        return [self.random.choice(choices) for _ in x.shape[2:]]

    def convolved(self, x):
        groups = self.random.choice([1, 1, 4])
        weight = self.whole(4, 4 // groups, *self.each_side(x, 1, 2, 3, 3, 4)) / 4
        settings = self.each_side(x, 1, 1, 2, 3), self.each_side(x, 0, 1, 1, 2), self.each_side(x, 1, 1, 1, 2)
        return getattr(F, f"conv{x.ndim - 2}d")(x, weight, self.random.choice([None, self.whole(4)]), *settings, groups)

    def residual(self, x):
        """Its sum needs the bands to be where they were."""
        mode = self.random.choice(["constant", "replicate", "reflect", "circular"])
        weight = self.whole(4, 4, *[3] * (x.ndim - 2)) / 8
        return x + getattr(F, f"conv{x.ndim - 2}d")(F.pad(x, [1, 1] * (x.ndim - 2), mode), weight)

    def padded(self, x):
        amounts = self.each_side(x, 0, 1, 2) + self.each_side(x, 0, 1, 3)
        mode = self.random.choice(["constant", "replicate", "reflect", "circular"])
        return F.pad(x, amounts, mode, 0.5 if mode == "constant" else None)

    def pooled(self, x):
        pool = getattr(F, f"{self.random.choice(['avg', 'max'])}_pool{x.ndim - 2}d")
        return pool(x, self.each_side(x, 1, 2, 3), self.random.choice([None, self.each_side(x, 1, 2)]))

    def resampled(self, x):
        sizes = {"size": self.each_side(x, 1, 4, 7, 16)}
        factors = {"scale_factor": self.each_side(x, 1.0, 2.0, 2.0, 1.5)}
        mode = self.random.choice(["nearest", "nearest-exact"])
        return F.interpolate(x, mode=mode, **self.random.choice([sizes, factors]))

    def shuffled(self, x):
        larger = F.pixel_shuffle(torch.cat([x, x.cos(), -x, x * x], 1).movedim(1, -3).contiguous(), 2).sin()
        return (F.pixel_unshuffle(larger, 2)[..., :4, :, :] if self.random.random() < 0.5 else larger).movedim(-3, 1)

    def normed(self, x):
        affine = self.random.choice([(None, None), (self.whole(4), self.whole(4))])
        return F.group_norm(x + 10, self.random.choice([1, 2]), *affine, eps=self.random.choice([0.1, 0.01]))

    def reduced(self, x):
        reduce = self.random.choice([torch.sum, torch.mean, torch.amax, torch.amin, torch.std, torch.var])
        return x - reduce(x, list(range(1, x.ndim)), keepdim=True).tanh()

    def run(self):
        steps = [self.convolved] * 3 + [self.residual, self.padded, self.pooled, self.resampled, self.shuffled]
        steps += [self.normed, self.reduced, lambda x: F.batch_norm(x, self.whole(4), self.whole(4).exp())]
        tensors = [self.picture()]
        for _ in range(6):
            step = self.random.choice(steps)
            self.history.append(step.__name__)
            state = self.random.getstate(), self.generator.get_state()
            try:
                size = step(torch.zeros(tensors[-1].shape, dtype=torch.float64)).numel()
            except (RuntimeError, ValueError):  # such as a kernel that is larger than the picture
                continue
            if 0 < size < 20_000:
                self.random.setstate(state[0])
                self.generator.set_state(state[1])
                tensors.append(step(tensors[-1]))
        return tensors


def in_bands(scope, whole, axis, seed):
    draw = random.Random(seed)
    cuts = sorted(draw.randint(0, whole.shape[axis]) for _ in scope.division.shares[1:])
    bands = spans_between([0, *cuts, whole.shape[axis]])
    mine = bands[scope.division.index]
    rows = with_bands(Rows(axis, (), (), scope.division), bands)
    return from_band(whole.narrow(axis, mine.start, len(mine)).clone(), rows, whole.dim_order(), scope)


SEEDS = [range(25), pytest.param(range(25, 500), marks=pytest.mark.long)]


@pytest.mark.parametrize("seeds", SEEDS, ids=len)
@pytest.mark.parametrize("ranks", [2, 3, pytest.param(5, marks=pytest.mark.long)])
def test_random_chains_on_pictures_match_plain_tensors_without_a_gather(ranks, seeds):
    for seed in seeds:
        plain = PictureChain(ranks * 1000 + seed, lambda x, *_: x)
        expected = plain.run()

        def run(scope, seed=seed):
            tensors = PictureChain(ranks * 1000 + seed, partial(in_bands, scope)).run()
            return scope.gathers, [gathered(x) for x in tensors]

        for gathers, found in on_ranks([1] * ranks, run):
            torch.testing.assert_close(found, expected, msg=lambda text: f"{seed} {plain.history}: {text}")  # noqa: B023
            assert gathers == 0, (seed, plain.history)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_group_norm_keeps_its_digits_far_from_zero(dtype):
    x = (noise(2, 8, 33, 64) + 20).to(dtype)
    exact = F.group_norm(x.double(), 4)
    for found in on_ranks((1, 1, 1), lambda scope: gathered(F.group_norm(in_bands(scope, x, 2, 1), 4))):
        assert (found - exact).abs().max() <= 2 * (F.group_norm(x, 4) - exact).abs().max()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def joint_block(text, image):
    x = torch.cat([text, F.layer_norm(image, [24]) * (1 + noise(2, 1, 24))], 1)
    q, k, v = F.linear(x, noise(72, 24) / 5).view(2, -1, 3, 3, 8).permute(2, 0, 3, 1, 4)
    q, k = comfy_kitchen.apply_rope(F.rms_norm(q, [8]), k, noise(2, 1, 18, 4, 2, 2))
    out = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(2, 18, 24)
    image += F.gelu(out[:, 5:])
    return image


def by_frames(text, image):
    frames = image[:, 1:].unflatten(1, (4, 3)) * noise(2, 4, 1, 24)
    return frames.flatten(0, 2).relu().view(2, 12, 24) + image[:, 1:]


def masked_and_grouped(text, image):
    q, k = image.unflatten(2, (4, 6)).transpose(1, 2), text[..., :12].unflatten(2, (2, 6)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, k.cos(), noise(2, 1, 13, 5), enable_gqa=True)


@pytest.mark.parametrize("function", [joint_block, by_frames, masked_and_grouped])
def test_what_transformers_do_needs_no_gather(function):
    def run(scope):
        result = function(cut(noise(2, 5, 24), 1, 2, scope), cut(noise(2, 13, 24, seed=1), 1, 2, scope))
        return scope.gathers, isinstance(result, Split), gathered(result)

    for gathers, split, result in on_ranks((1, 2, 1), run):
        assert (gathers, split) == (0, True)
        torch.testing.assert_close(result, function(noise(2, 5, 24), noise(2, 13, 24, seed=1)), atol=1e-4, rtol=1e-4)


def test_causal_attention_is_gathered():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    for result in on_ranks((1, 1), lambda scope: attend(cut(noise(1, 2, 9, 4), 2, 3, scope))):
        torch.testing.assert_close(result, attend(noise(1, 2, 9, 4)))


@pytest.mark.parametrize("ask", [lambda x: x.data_ptr(), torch.from_dlpack, torch.Tensor.data_ptr])
def test_a_split_tensor_hands_out_no_address(ask):
    with pytest.raises((NeedsMemory, RuntimeError)):
        on_ranks((1, 1), lambda scope: ask(cut(noise(1, 4, 2), 1, 2, scope)))
