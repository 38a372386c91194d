"""Starts, calls and watches the workers, from ComfyUI's process or a script's."""
