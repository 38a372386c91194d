"""Runs in a worker process: answers the client's calls, holds the models and samples."""
