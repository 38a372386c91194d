"""One rank of test_links.py: exchanges of random sizes on the shared link, several at a time, with every byte checked.

python link_rank.py NAME RANK RANKS DEVICE COUNT
"""

import random
import sys
from collections import deque

import torch
from comfyui_lockstep.parallel.context.exchange import Groups
from comfyui_lockstep.parallel.context.links import segment
from comfyui_lockstep.parallel.context.links.shared import SharedLink

segment._LARGEST_SLOT = segment._SMALLEST_SLOT = 1024  # so that small messages wrap round the lanes


def main(name, rank, ranks, device, count):
    group = Groups(rank, ranks, SharedLink(name, rank, ranks, device)).everyone()
    noise = torch.randint(256, (2**17,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(device)
    load = torch.randn(2048, 2048, device=device) if device.type == "cuda" else None
    draw, under_way = random.Random(0), deque()  # all ranks draw alike
    for number in range(count):
        largest = draw.choice([1, 8, 1500, 1500, 40_000])
        parts = {}
        for source in range(ranks):
            for target in range(ranks):
                parts[source, target] = noise[draw.randrange(2**16) :][: draw.randrange(largest)]
        sent, expected = [parts[rank, other] for other in range(ranks)], [parts[other, rank] for other in range(ranks)]
        if load is not None and number % 8 == 0:
            load @ load  # the copy must wait for this, and for the cat behind it
        arrival = group.exchange(torch.cat(sent), [len(part) for part in sent], [len(part) for part in expected])
        under_way.append((arrival, torch.cat(expected)))
        while len(under_way) > draw.randrange(3):
            arrival, expected = under_way.pop() if draw.random() < 0.2 else under_way.popleft()
            assert torch.equal(arrival(), expected), f"exchange {number}"
        if number % 10 == 0:
            assert group.largest([number + rank, -rank]) == [number + ranks - 1, 0]
    for arrival, expected in under_way:
        assert torch.equal(arrival(), expected)


if __name__ == "__main__":
    name, rank, ranks, device, count = sys.argv[1:]
    main(name, int(rank), int(ranks), torch.device(device), int(count))
