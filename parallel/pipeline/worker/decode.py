"""Decodes with the VAE's own code, whole or by tiles that the ranks share.

For tiles, every rank runs the VAE's tiled decode with a decoder that computes only this rank's. One rank then runs it
once more with a decoder that hands back the finished tiles, so the cutting and blending are diffusers' own.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...common.swapping import swapped

if TYPE_CHECKING:
    from diffusers import AutoencoderKL


Tiles = dict[str, Tensor]  # by the number of the decoder's call


def _decode(vae: "AutoencoderKL", arguments: Sequence[Tensor | None], tiled: bool) -> Tensor:
    vae.use_tiling = tiled
    vae.use_slicing = True
    latents, *others = arguments
    assert latents is not None
    return vae.decode(latents.to(vae.dtype), *others).sample


def decode_share(
    vae: "AutoencoderKL", arguments: Sequence[Tensor | None], rank: int, ranks: int, tick: Callable[[], None]
) -> Tiles:
    """This rank's tiles, on the host."""
    real = vae.decoder.forward
    tiles = {}
    calls = -1
    tile = -1
    history = None

    def forward(z: Tensor, *args: Tensor | None, **kwargs: list[Tensor] | list[int] | None) -> Tensor:
        nonlocal calls, tile, history
        # A causal VAE decodes a tile frame by frame, with one list of cached features for all of its frames.
        if history is None or kwargs.get("feat_cache") is not history:
            tile += 1
            history = kwargs.get("feat_cache")
        calls += 1
        if tile % ranks == rank:
            tick()
            tiles[str(calls)] = real(z, *args, **kwargs).cpu()
        return torch.empty(1, 12, *[1] * (z.ndim - 4), 0, 0)

    with swapped(vae.decoder, "forward", forward):
        _decode(vae, arguments, tiled=True)
    return tiles


def decode_frames(vae: "AutoencoderKL", arguments: Sequence[Tensor | None], tiles: Tiles | None) -> Tensor:
    """[batch, time, height, width, 3] in 0..1, from all ranks' tiles or else decoded whole."""
    if tiles is None:
        pixels = _decode(vae, arguments, tiled=False)
    else:
        calls = iter(range(len(tiles)))
        with swapped(vae.decoder, "forward", lambda *args, **kwargs: tiles.pop(str(next(calls)))):
            pixels = _decode(vae, arguments, tiled=True)
    pixels = pixels[:, :, None] if pixels.ndim == 4 else pixels
    return pixels.mul_(0.5).add_(0.5).clamp_(0, 1).movedim(1, -1)
