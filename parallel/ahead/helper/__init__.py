"""The half in a helper's process."""
