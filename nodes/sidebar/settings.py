"""The sidebar's settings: the switch, two flags beside it, and the config that the workers use."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from ...parallel.common import saved
from ...parallel.common.aliases import Config
from ...parallel.common.errors import InputError
from ...parallel.common.specs import Parallel, shown
from ...parallel.pool.protocol import Json

MAX_BYTES = 16 * 1024  # of all settings as JSON
_FLAGS = ("enabled", "start_with_comfyui", "one_job_at_a_time")


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    start_with_comfyui: bool = False
    one_job_at_a_time: bool = False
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
                raise InputError(f"{name} is {shown(value)}. It {wanted} be true or false.")
        values: Config = known | changes
        parallel = Parallel(**{setting.name: values[setting.name] for setting in fields(Parallel)})
        return replace(self, parallel=parallel, **{name: values[name] for name in _FLAGS})

    @classmethod
    def read(cls, path: Path) -> tuple["Settings", list[str]]:
        """Every saved setting that is right, and a sentence on each that is not."""
        settings = cls()
        wrong = []
        try:
            values = saved.read(path, MAX_BYTES) if path.exists() else {}
            if not isinstance(values, dict):
                raise ValueError("it is not a JSON object")
        except (OSError, ValueError) as error:
            text = f"Lockstep starts with its usual settings, for {path.name} cannot be used: {error}."
            return settings, [f"{text} {saved.set_aside(path)}".strip()]
        for name, value in values.items():
            try:
                settings = settings.changed({name: value})
            except InputError as error:
                wrong.append(f"One setting in {path.name} is passed over: {error}")
        return settings, wrong

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".new")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self.as_json(), indent=2))
            draft.replace(path)
        except OSError as error:
            raise InputError(f"The settings cannot be saved to {path}: {error.strerror}.") from None
