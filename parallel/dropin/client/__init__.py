"""The drop-in route in ComfyUI's process. entry.py and switch.py are the two ways in."""
