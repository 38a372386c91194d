"""Checks a job of the pipeline route, and takes the workers through its phases."""
