"""Random chains of operations on split tensors, against the same chains on plain tensors. Ranks are threads here."""

import random

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfyui_lockstep.parallel.context.split.tensor import NeedsMemory, Split, cut, gathered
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
    for seed in range(1000 * len(shares), 1000 * len(shares) + 150):
        plain = Chain(seed, lambda x, start, stop: x)
        expected = plain.run()

        def run(scope, seed=seed):
            tensors = Chain(seed, lambda x, start, stop: cut(x, start, stop, scope)).run()
            return [gathered(x) for x in tensors], [x.local.numel() for x in tensors if isinstance(x, Split)]

        for found, held in on_ranks(shares, run):
            torch.testing.assert_close(found, expected, msg=lambda text: f"{seed} {plain.history}: {text}")  # noqa: B023
            still_split += len(held)
            empty_shards += held.count(0)
    assert still_split > 150 * len(shares) * 4, "most chains must test the rules, and not the gather"
    assert empty_shards > 100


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
