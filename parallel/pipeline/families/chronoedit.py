"""ChronoEdit: Wan's image-to-video model, whose last frame is the edited picture.

With temporal reasoning, the first steps run on a longer clip. Then all but its first and last latent frames are
dropped, from the solver's history too, so the second stage has fewer tokens.
"""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from ...common.errors import InputError
from ...common.specs import Request
from ...common.work import Work
from ..files.folder import Folder, model_name
from ..messages import Decoded
from .base import Arguments, Stage
from .parts import Parts
from .solvers import Latents, edit_history
from .wan import Wan

if TYPE_CHECKING:
    from diffusers import AutoencoderKL


def _ends(latents: Tensor) -> Tensor:
    return latents[:, :, :: latents.shape[2] - 1]


class ChronoEdit(Wan):
    name = "ChronoEdit"
    pipelines = ("ChronoEditPipeline",)
    encoder_pipeline = "ChronoEditPipeline"
    needs = (*Wan.needs, "image_encoder", "image_processor")
    transformer = "ChronoEditTransformer3DModel"
    video = False
    settings = ("batch_size", "reasoning_steps", "reasoning_frames")
    defaults: ClassVar = {"width": 1280, "height": 720, "steps": 50, "cfg": 5.0}

    def claims(self, folder: Folder) -> bool:
        """The makers' folder names Wan's pipeline, and their code picks the classes. So its name counts too."""
        if folder.pipeline != Wan.encoder_pipeline or "image_encoder" not in folder.components:
            return super().claims(folder)
        config = folder.config("transformer")
        names = f"{model_name(folder.path / 'transformer')} {config.get('_class_name')}"
        return "rope_temporal_skip_len" in config or bool(re.search("chrono.?edit", names, re.IGNORECASE))

    def transformer_classes(self) -> tuple[str, ...]:
        return self.transformer, Wan.transformer

    def frames(self, request: Request) -> int:
        if not request.reasoning_steps and request.reasoning_frames != Request.reasoning_frames:
            raise InputError(f"reasoning_frames is {request.reasoning_frames}, which needs reasoning_steps above 0.")
        self.check_step("reasoning_frames", request.reasoning_frames, 4, first=5)
        return request.reasoning_frames if request.reasoning_steps else 5

    def outline(self, folder: Folder, request: Request) -> list[Work]:
        (work,) = super().outline(folder, request)
        if not request.reasoning_steps:
            return [work]
        steps = min(request.reasoning_steps, request.steps)
        frames = self.latent_shape(folder, request)[2]
        edit = replace(work, tokens=work.tokens // frames * 2, steps=request.steps - steps)
        return [replace(work, name="reasoning", steps=steps), edit]

    def stages(self, parts: Parts, request: Request, inputs: Arguments) -> list[Stage]:
        if not request.reasoning_steps:
            return super().stages(parts, request, inputs)
        reasoning = self.stage(parts, request, inputs)
        edit = self.stage(parts, request, inputs | {"condition": _ends(inputs["condition"])})

        def enter(latents: Latents) -> Latents:
            edit_history(reasoning.solver, _ends)
            return [_ends(latents[0])]

        return [
            replace(reasoning, steps=reasoning.steps[: request.reasoning_steps]),
            replace(edit, solver=reasoning.solver, steps=edit.steps[request.reasoning_steps :], enter=enter),
        ]

    def vae_arguments(self, vae: "AutoencoderKL", latents: Latents) -> tuple[Tensor]:
        return (_ends(latents[0]),)

    def outputs(self, parts: Parts, frames: Tensor, latents: Latents) -> Decoded:
        return Decoded(frames[:, -1])
