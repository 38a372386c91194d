"""Where this package is. ComfyUI imports it under a name of its own, and a worker under another."""

from pathlib import Path

PACKAGE = __name__.rsplit(".", 2)[0]  # `parallel`, under the name that it has in this process
ROOT = Path(__file__).parents[2]
# Each has a folder here and its nodes in nodes/. Nothing else names them, so either works without the other.
ROUTES = [name for name in ("pipeline", "dropin") if (ROOT / "parallel" / name / "messages.py").is_file()]
