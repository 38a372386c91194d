"""Reads model folders, checkpoints and LoRA files. Runs in both processes."""
