"""The second rank's card is nearly full."""

import os


def install(names):
    stock = names["get_free_memory"]

    def get_free_memory(dev=None, torch_free_too=False):
        free = stock(dev, torch_free_too)
        return 2**32 if os.environ.get("RANK") == "1" and not torch_free_too else free

    get_free_memory.__module__ = names["__name__"]
    names["get_free_memory"] = get_free_memory
