"""The workers' processes, the calls to them, and the planner. It knows neither route."""
