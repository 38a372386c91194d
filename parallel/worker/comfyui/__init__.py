"""Runs ComfyUI's own models in a worker. Nothing else in parallel/ imports ComfyUI."""
