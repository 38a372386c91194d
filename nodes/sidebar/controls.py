"""The switch and the settings under it: those in force, and those that were typed in the sidebar and refused."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ...parallel.common.dependencies import DROP_IN, check_dependencies
from ...parallel.common.errors import InputError, LockstepError
from ...parallel.common.specs import Parallel
from ...parallel.pool.client.comfyui import host, notices, other_cards
from ...parallel.pool.client.comfyui.between_prompts import BetweenPrompts
from ...parallel.pool.client.config_check import checked
from ...parallel.pool.client.devices import why_one_card
from ...parallel.pool.client.engine import ENGINE
from ...parallel.pool.protocol import Json
from ...parallel.pool.seams import Feature
from .. import config
from .settings import Settings

_ANY_LAYOUT: dict[str, Json] = {"ulysses": 0, "ring": 0, "cfg_parallel": "auto"}
# What is given up, in turn, if the saved settings no longer suit the machine
_FALLBACKS: dict[str, dict[str, Json]] = {
    "": {},
    "Lockstep chooses the layout itself": _ANY_LAYOUT,
    "Lockstep chooses the layout, attention and transport": _ANY_LAYOUT | {"attention": "auto", "transport": "auto"},
    "Use all GPUs is off": {"enabled": False, "start_with_comfyui": False},
}
_SHOWN = 5  # wrong settings


class Refusal(NamedTuple):
    value: Json
    error: str


def _pool_of(settings: Settings) -> tuple[bool, str, str]:
    """The settings whose change starts the workers, even after Stop."""
    return settings.enabled, settings.parallel.devices, settings.parallel.transport


def _start_workers(parallel: Parallel) -> None:
    from ...parallel.dropin.client.entry import start_workers

    with suppress(LockstepError):  # a job or the Start button then says why not
        check_dependencies(DROP_IN)
        if not why_one_card(parallel, host.own_device()):
            start_workers(parallel)


class Controls:
    def __init__(self, path: Path) -> None:
        self.settings = Settings()
        self.refused: dict[str, Refusal] = {}  # by setting
        self._flips: list[float] = []  # when the switch went on, off, on and so forth
        self._path = path
        self._switch = ExitStack()
        self._leaving = BetweenPrompts("free the workers' memory", self._leave)

    def was_on(self, moment: float) -> bool:
        return sum(flip <= moment for flip in self._flips) % 2 == 1

    def load(self) -> None:
        """Puts the saved settings in force, as far as they still work."""
        saved, wrong = Settings.read(self._path)
        self.settings = saved
        refusal = None
        for outcome, changes in _FALLBACKS.items():
            try:
                self._apply(saved.changed(changes), save=False)
            except LockstepError as error:
                refusal = error
                continue
            if refusal:
                wrong.append(f"{outcome}, for the saved settings no longer work: {refusal}")
            break
        if wrong:
            notices.post(Settings, " ".join(wrong[:_SHOWN]))
        if self.settings.enabled or self.settings.start_with_comfyui:
            _start_workers(self.settings.parallel)

    def change(self, changes: Json) -> None:
        """All or nothing. Raises LockstepError."""
        self._apply(self.settings.changed(changes))
        assert isinstance(changes, dict)
        self._try_each({name: value for name, value in self._still_wanted().items() if name not in changes})

    def type_in(self, typed: Json) -> None:
        """A wrong value is kept with its reason, until it is replaced or another setting makes it right."""
        if not isinstance(typed, dict) or not typed.keys() <= self.settings.as_json().keys():
            raise InputError("The fields must be a JSON object of settings.")
        wanted = self._still_wanted() | typed
        with suppress(LockstepError):  # two values may be right only together
            self._apply(self.settings.changed(wanted))
            wanted = {}
        self._try_each(dict(reversed(wanted.items())))

    def _still_wanted(self) -> dict[str, Json]:
        """The refused values to try again. Switches are left out, so that none turns itself on later."""
        return {name: refusal.value for name, refusal in self.refused.items() if not isinstance(refusal.value, bool)}

    def _try_each(self, wanted: dict[str, Json]) -> None:
        self.refused = {}
        for name, value in wanted.items():
            try:
                self._apply(self.settings.changed({name: value}))
            except LockstepError as error:
                self.refused[name] = Refusal(value, str(error))

    def _apply(self, settings: Settings, save: bool = True) -> None:
        """Changes nothing if it raises."""
        if settings.enabled or settings.parallel != self.settings.parallel:
            checked(settings.parallel)
        if settings.enabled:
            check_dependencies(DROP_IN)
        if save:
            settings.write(self._path)
            notices.withdraw(Settings)
        self._switch.close()
        if settings.enabled:
            self._turn_on(settings.parallel, settings.one_job_at_a_time)
        if settings.enabled != self.was_on(time.time()):
            self._flips.append(time.time())
        if self.settings.enabled and not settings.enabled:
            notices.withdraw(Feature.SWITCH)
            ENGINE.give_up_starting()
            self._leaving.ask()
        if save and settings.enabled and _pool_of(settings) != _pool_of(self.settings):
            _start_workers(settings.parallel)
        self.settings = settings

    def _turn_on(self, parallel: Parallel, one_job_at_a_time: bool) -> None:
        from ...parallel.dropin.client.entry import load_feature

        config.note_giver(config.SIDEBAR, parallel)
        if switch := load_feature(Feature.SWITCH):
            self._switch.enter_context(switch.switched_on(parallel))
            if not one_job_at_a_time:
                self._switch.enter_context(other_cards.working_ahead(parallel))

    def _leave(self) -> None:
        if not self.settings.enabled:  # it may be on again by now
            host.leave_memory()
