"""What a worker does with a loaded model: denoise and decode."""
