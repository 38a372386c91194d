"""Working ahead in ComfyUI's queue: a job on each card. Lockstep runs without this folder, one job at a time.

On each card but ComfyUI's own, a *helper* runs a waiting job as far as its output nodes. A helper is a ComfyUI without
a page. When the job's turn comes, ComfyUI finds the results in its cache, and only saves them.
"""
