"""One run of a sampler. around_run.py surrounds it, takeover.py prepares it, and steps.py shows each step."""
