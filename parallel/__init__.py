"""The engine. Nothing in here imports ComfyUI."""
