"""The sidebar's settings: the switch, whether the workers start with ComfyUI, and the config that both use."""

import json
import logging
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from ..parallel.common.errors import InputError
from ..parallel.common.loose import Config
from ..parallel.common.protocol import Json
from ..parallel.common.specs import Parallel

log = logging.getLogger(__name__)

_FLAGS = ("enabled", "start_with_comfyui")


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    start_with_comfyui: bool = False
    parallel: Parallel = field(default_factory=Parallel)

    def as_json(self) -> Config:
        return {name: getattr(self, name) for name in _FLAGS} | asdict(self.parallel)

    def changed(self, changes: Json) -> "Settings":
        """Raises InputError, which names the wrong value."""
        if not isinstance(changes, dict):
            raise InputError('The settings must be a JSON object, such as {"enabled": true}.')
        known = self.as_json()
        for name, value in changes.items():
            if name not in known:
                raise InputError(f"{name[:40]} is not a setting. Known: {', '.join(known)}.")
            if isinstance(known[name], bool) != isinstance(value, bool):
                wanted = "must" if isinstance(known[name], bool) else "cannot"
                raise InputError(f"{name} is {json.dumps(value)[:80]}. It {wanted} be true or false.")
        values: Config = known | changes
        parallel = Parallel(**{setting.name: values[setting.name] for setting in fields(Parallel)})
        return replace(self, parallel=parallel, **{name: values[name] for name in _FLAGS})

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            return cls().changed(json.loads(path.read_bytes())) if path.exists() else cls()
        except (OSError, ValueError) as error:
            log.warning("Lockstep starts with its usual settings, for %s cannot be used: %s", path, error)
            return cls()

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".new")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self.as_json(), indent=2))
            draft.replace(path)
        except OSError as error:
            raise InputError(f"The settings cannot be saved to {path}: {error.strerror}.") from None
