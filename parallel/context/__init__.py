"""Context parallelism for an unmodified diffusers transformer. Runs in the workers."""
