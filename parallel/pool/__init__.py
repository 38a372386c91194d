"""The worker processes, their control channel and their supervisor."""
