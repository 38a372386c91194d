"""The drop-in route in ComfyUI's process. spread.py and switch.py are the two ways in."""
