"""Sends a live model to the workers, and keeps their copy equal to it."""
