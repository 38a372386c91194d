"""Reads model folders, quantised weights and LoRA files."""
