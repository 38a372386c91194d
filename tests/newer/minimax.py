"""MiniMax-H3's VAE picks frames, batches its tiles by free memory, and may have a decoder with no tiles."""

import comfy.model_management
import torch


def tiled_decode(self, z, frames):
    size = self.tile_size // self.vae_ratio
    rows = []
    for row in z.split(size, -2):
        tiles, done = list(row.split(size, -1)), []
        count = max(1, min(4, int(comfy.model_management.get_free_memory(z.device)) // 2**27))
        while tiles:
            group = [tile for tile in tiles[:count] if tile.shape == tiles[0].shape]
            done += self._decode_pixels(torch.cat(group)).chunk(len(group))
            tiles = tiles[len(group) :]
        rows.append(torch.cat([tile[:, :, frames] for tile in done], -1))
    return torch.cat(rows, -2)


def _adaptive_decode(self, z, frames=slice(None)):
    if getattr(self, "noncausal", False):
        return self.decoder(self.post_quant_conv(z))[:, :, frames]
    return self.tiled_decode(z, frames)


def install(names):
    names["MiniMaxH3VideoVAE"].tiled_decode = tiled_decode
    names["MiniMaxH3VideoVAE"]._adaptive_decode = _adaptive_decode
