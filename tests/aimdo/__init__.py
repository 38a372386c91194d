"""Stands for comfy-aimdo, so that ComfyUI's dynamic VRAM runs on a CPU. `comfy_copy.dynamic` puts it in a ComfyUI.

RAM plays the card. ComfyUI's own patcher, streaming, prefetching and counting of pins then run as they do for users.
It shows nothing of devices, of streams, or of a card that fills up.
"""
