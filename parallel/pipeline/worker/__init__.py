"""Loads a diffusers folder's parts in a worker, and encodes, samples and decodes with them."""
