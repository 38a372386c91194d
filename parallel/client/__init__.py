"""Runs in the caller's process, such as ComfyUI's: starts the workers, plans a job and takes them through it."""
