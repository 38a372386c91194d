"""One of two ranks: times an exchange on the shared link, a run of products, and both at once.

python link_speed.py NAME RANK DEVICE
"""

import json
import sys
import time

import torch
from comfyui_lockstep.parallel.context.exchange import Groups
from comfyui_lockstep.parallel.context.links.shared import SharedLink

SIZE = 2**27  # bytes


def main(name, rank, device):
    group = Groups(rank, 2, SharedLink(name, rank, 2, device)).everyone()
    on_card = device.type == "cuda"
    message = torch.full((SIZE,), rank + 1, dtype=torch.uint8, device=device)
    matrix, sizes = torch.randn([4096 if on_card else 256] * 2, device=device), [SIZE * rank, SIZE * (1 - rank)]

    def seconds(exchanging, computing):
        group.largest([0])
        start = time.perf_counter()
        arrival = group.exchange(message, sizes, sizes) if exchanging else None
        for _ in range(8 if computing else 0):
            matrix @ matrix
        arrived = arrival() if arrival else None
        if on_card:
            torch.cuda.synchronize()
        taken = time.perf_counter() - start
        assert arrived is None or (arrived == 2 - rank).all()
        return taken

    link, compute, both = (min(seconds(*case) for _ in range(4)) for case in ((1, 0), (0, 1), (1, 1)))
    print(json.dumps({"GB/s": SIZE / link / 1e9, "overlap": (link + compute - both) / min(link, compute)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), torch.device(sys.argv[3]))
