"""One call of a VAE, in bands or by tiles. It starts in calls.py."""
