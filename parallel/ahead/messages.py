"""The calls that a helper answers. It tells of a node's progress by `Advanced`, with the node's id as the phase."""

from typing import Any

from ..common.aliases import Config
from ..pool.messages import Call, Phase, Record

Graph = dict[str, Config]  # a prompt, by the node's id
Stamps = dict[str, tuple[int, int] | None]  # by path: when a file was changed and its size, or None if it is not there


class StartComfyUI(Call[None]):
    """A helper's first call."""

    phase = Phase.START
    command_line: list[str]  # ComfyUI's own
    environment: dict[str, str | None]  # None takes a variable away
    packs: list[str]  # the only node packs to import
    cache_type: str  # these two are those of ComfyUI's executor
    cache_args: Config
    pinnable: float  # bytes of RAM


class Worked(Record):
    """The results of a job, and all that they are right only for."""

    outputs: dict[str, list]  # by node
    ui: dict[str, Config]  # by node
    previews: dict[str, bytes]  # the files that `ui` names, by their path in the temp folder
    fingerprints: dict[str, str | None]  # by node, of what its IS_CHANGED gave
    stamps: Stamps  # of the files and folders that the nodes have read or named
    edits: dict[str, str]  # the helper's, as `packs.edits` gives them


class WorkAhead(Call[Worked]):
    """It is refused if the helper cannot run the job. The refusal completes "because"."""

    phase = Phase.SAMPLE
    prompt_id: str
    graph: Graph
    extra: Config
    outputs: list[str]
    in_turn: list[str]  # nodes that only ComfyUI may run
    lazy: list[tuple[str, str]]  # the nodes and names of inputs that may never be asked for
    folders: dict[str, Any]  # ComfyUI's folders of models, to which any pack may have added


class FreeCard(Call[None]):
    phase = Phase.LOAD
    with_cache: bool  # also the nodes' results, and so the models in RAM
