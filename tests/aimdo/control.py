from types import SimpleNamespace


def init(**options):
    return True


def init_devices(devices):
    import torch

    pinning = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0)
    torch.cuda.cudart = lambda: pinning
    return True


def __getattr__(name):
    if name == "analyze" or name.startswith("set_log_"):
        return lambda: None
    raise AttributeError(name)
