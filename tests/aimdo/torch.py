import torch


def aimdo_to_tensor(allocation, device):
    vbar, address, _ = allocation
    return vbar.memory[address]


def hostbuf_to_tensor(buffer):
    return torch.frombuffer(buffer.memory, dtype=torch.uint8, count=buffer.size)
