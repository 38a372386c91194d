"""The sidebar's HTTP routes, and the state that they give to the page."""
