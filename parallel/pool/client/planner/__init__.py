"""Chooses each job's placement and layouts, by estimated and measured times."""
