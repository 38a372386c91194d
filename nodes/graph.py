"""The prompt that ComfyUI is running, and its nodes as the user knows them."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ..parallel.common.loose import Config

Prompt = dict[str, Config]  # by the node's id


@dataclass(frozen=True)
class Place:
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

    def upstream(self) -> Iterator["Place"]:
        """The nodes that this one depends on, each once."""
        waiting, seen = [self.node], {self.node}
        while waiting:
            for value in self.prompt[waiting.pop()]["inputs"].values():
                source = value[0] if isinstance(value, list) and len(value) == 2 else None
                if isinstance(source, str) and source in self.prompt and source not in seen:
                    seen.add(source)
                    waiting.append(source)
                    yield Place(self.prompt_id, self.prompt, source)


def running_node() -> Place | None:
    """None outside ComfyUI's queue. A node that another has made stands for its maker."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    context = server and sys.modules["comfy_execution.utils"].get_executing_context()
    if not (server and context):
        return None
    node = context.node_id.partition(".")[0]
    for _, prompt_id, prompt, *_ in list(server.prompt_queue.currently_running.values()):
        if prompt_id == context.prompt_id and node in prompt:
            return Place(prompt_id, prompt, node)
    return None
