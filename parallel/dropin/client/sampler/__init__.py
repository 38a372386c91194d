"""One run of a sampler. It goes down from spreading.py through sampling.py and steps.py to sending.py."""
