"""Each scenario runs something with Lockstep and without, and gives the facts that a test needs."""
