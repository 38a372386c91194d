"""The drop-in route: the workers run the very model that ComfyUI holds. The files here serve both halves."""
