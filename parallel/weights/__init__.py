"""Checkpoints, quantised formats, LoRAs and where weights live."""
