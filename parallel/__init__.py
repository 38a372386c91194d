"""The engine. client/ runs in the caller's process, worker/ in the workers, and the other folders serve both."""
