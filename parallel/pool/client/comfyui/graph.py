"""The prompt that ComfyUI is running, and its nodes as the user knows them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....common.aliases import Config

Prompt = dict[str, Config]  # by the node's id


@dataclass(frozen=True)
class GraphNode:
    """A node of a queued prompt."""

    prompt_id: str
    prompt: Prompt
    node: str

    @property
    def kind(self) -> type:
        return sys.modules["nodes"].NODE_CLASS_MAPPINGS[self.prompt[self.node]["class_type"]]

    @property
    def title(self) -> str:
        node = self.prompt[self.node]
        usual = sys.modules["nodes"].NODE_DISPLAY_NAME_MAPPINGS.get(node["class_type"], node["class_type"])
        return str((node.get("_meta") or {}).get("title") or usual)

    def gives(self, output: str) -> bool:
        return output in getattr(self.kind, "RETURN_TYPES", ())

    def source(self, name: str) -> "GraphNode | None":
        """The node that the input of that name is linked to, if any."""
        value = self.prompt[self.node]["inputs"].get(name)
        node = value[0] if isinstance(value, list) and len(value) == 2 else None
        return GraphNode(self.prompt_id, self.prompt, node) if isinstance(node, str) and node in self.prompt else None

    def upstream(self) -> Iterator["GraphNode"]:
        """The nodes that this one depends on, each once."""
        waiting = [self]
        seen = {self.node}
        while waiting:
            place = waiting.pop()
            for source in map(place.source, self.prompt[place.node]["inputs"]):
                if source and source.node not in seen:
                    seen.add(source.node)
                    waiting.append(source)
                    yield source


def prompt_server() -> Any:
    """ComfyUI's, or None where there is none."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def running_node() -> GraphNode | None:
    """None outside ComfyUI's queue. A node that another has made stands for its maker."""
    server = prompt_server()
    context = server and sys.modules["comfy_execution.utils"].get_executing_context()
    if not (server and context):
        return None
    node = context.node_id.partition(".")[0]
    for _, prompt_id, prompt, *_ in list(server.prompt_queue.currently_running.values()):
        if prompt_id == context.prompt_id and node in prompt:
            return GraphNode(prompt_id, prompt, node)
    return None
