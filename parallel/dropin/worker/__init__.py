"""The drop-in route in a worker. calls.py lists what it answers."""
