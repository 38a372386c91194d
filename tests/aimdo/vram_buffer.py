"""ComfyUI imports this, and uses it only with streams."""
