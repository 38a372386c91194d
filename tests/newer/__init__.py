"""Stand-ins for what ComfyUI has gained since 0.33, with the same shapes of call. A copy has them as comfy.newer."""
