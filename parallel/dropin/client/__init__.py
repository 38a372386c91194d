"""The half that runs in ComfyUI's process."""
