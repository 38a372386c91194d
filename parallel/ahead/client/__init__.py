"""The half in ComfyUI's process, which hands out jobs and takes their results."""
