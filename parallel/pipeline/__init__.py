"""The pipeline route: the workers run a diffusers folder, in Lockstep's own loop."""
