"""A worker's call for the steps of the drop-in route, and what it keeps between them."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from ..layout import Layout
from ..sampling.loop import my_branches
from ..sampling.step_cache import StepCache
from ..specs import Model
from .rank import Rank

_MAX_CACHES = 8


class DropinCalls:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.residents = rank, rank.residents
        self._kept: dict[str, Tensor] = {}
        self._caches: dict[Any, StepCache] = {}

    def predict(
        self,
        model: Model,
        layout: Layout,
        branches: list[Any],
        keep: dict[str, Any],
        threshold: float,
        names: list[str],
    ) -> dict[str, Any]:
        """One step of the drop-in route.

        `keep` has conditioning to hold for later steps, or None to drop it; `branches` refer to it by its key. A
        branch has the same name in each step of a run, and no other branch has that name.
        """
        self._kept = {key: tensor for key, tensor in (self._kept | self.rank.here(keep)).items() if tensor is not None}
        if (team := self.rank.groups.team(layout)) is None:
            return self.rank.counts(0, 0) | {"predictions": {}}
        denoiser, results = self.residents.denoisers[model], {}
        self._caches = dict(list(self._caches.items())[-_MAX_CACHES:])
        for turn, index in enumerate(my_branches(team, len(branches))):
            arguments = tree_map(lambda x: self._kept.get(x, x) if isinstance(x, str) else x, branches[index])
            fresh = StepCache(threshold, denoiser.family.main)
            cache = self._caches.setdefault((names[index], layout, turn), fresh) if threshold else None
            results[str(index)] = denoiser.predict(team, self.rank.here(arguments), cache)
        predictions = results if team.context.index == 0 else {}
        return self.rank.counts(len(results), denoiser.tokens) | {"predictions": predictions}
