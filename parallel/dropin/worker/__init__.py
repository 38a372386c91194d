"""The half that runs in each worker."""
