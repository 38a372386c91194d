"""Why none of a job's samplers came to Lockstep. It is read from the graph, for nothing of ours has run."""

from ...parallel.pool.client.comfyui import notices
from ...parallel.pool.client.comfyui.graph import GraphNode
from ...parallel.pool.client.comfyui.prompts import UserJob
from ...parallel.pool.seams import Feature


def _outputs(place: GraphNode) -> set[str]:
    return set(map(str, getattr(place.kind, "RETURN_TYPES", ())))


def _is_ours(place: GraphNode) -> bool:
    return place.prompt[place.node]["class_type"].startswith("Lockstep")


def _samples(place: GraphNode) -> bool:
    inputs = place.prompt[place.node]["inputs"].keys()
    has_schedule = inputs & {"steps", "guider", "sigmas"} or inputs >= {"model", "seed"}
    return bool(has_schedule and _outputs(place) & {"LATENT", "IMAGE"}) and not getattr(place.kind, "API_NODE", False)


def own_sampler(job: UserJob) -> str:
    """The reason, if the job has run a sampler that gets no model of ComfyUI's, as WanVideoWrapper's does not."""
    for sampler in filter(_samples, job.uncached()):
        if not any("MODEL" in _outputs(place) or _is_ours(place) for place in [sampler, *sampler.upstream()]):
            return f"this graph has a sampler of its own, “{sampler.title}”, which runs on one card"
    return ""


def why_bypassed(job: UserJob, was_on: bool) -> str:
    """It completes "because". `was_on` is the switch, as the job began."""
    needed = job.needed()
    fresh = list(filter(_samples, job.uncached()))
    if not any(map(_samples, needed)):
        return "this graph has no sampler"
    if reason := own_sampler(job):
        return reason
    if not (was_on or any(map(_is_ours, needed))):
        return "Use all GPUs was off"
    if not fresh:
        return "ComfyUI answered from its cache. To sample again, change the seed"
    if notices.has(Feature.SWITCH) or notices.has(Feature.SAMPLER):
        return "Lockstep needs an update for this ComfyUI"
    if not was_on:
        return f"Use all GPUs was off, and no Lockstep node gave “{fresh[0].title}” its model"
    return f"“{fresh[0].title}” sampled nothing through ComfyUI"
