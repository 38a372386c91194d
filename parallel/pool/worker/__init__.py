"""A worker's process. It joins the pool, and hands each call to the route that answers it."""
