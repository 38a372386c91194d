"""A node pack that has no node, and changes the result of one of ComfyUI's."""

import comfy.utils

NODE_CLASS_MAPPINGS = {}
_stock = comfy.utils.common_upscale


def _inverted(*args, **kwargs):
    return 1 - _stock(*args, **kwargs)


comfy.utils.common_upscale = _inverted
