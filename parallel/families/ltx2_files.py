"""The half of the LTX-2 family that knows single files and ComfyUI's conventions."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from torch import Tensor

from ..errors import InputError
from ..weights.naming import Naming
from .base import Arguments, Shapes, count_blocks


class Ltx2Files:
    marker: ClassVar[str] = "audio_adaln_single.linear.weight"
    # The connectors turn a prompt into context once, before sampling. 2.3 has no caption projection to run with them.
    host_keys: ClassVar[str] = r"(video|audio)_embeddings_connector\."
    core_options: ClassVar[tuple[str, ...]] = ("stg_self_attn_blocks", "a2v_cross_attn", "v2a_cross_attn")
    naming: ClassVar[Naming] = Naming(
        {
            "patchify_proj": "proj_in",
            "^av_ca_(video|audio)_scale_shift_adaln_single": r"av_cross_attn_\1_scale_shift",
            "^av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
            "^av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
            "prompt_adaln_single": "prompt_adaln",
            "adaln_single": "time_embed",
            "scale_shift_table_a2v_ca_(video|audio)": r"\1_a2v_cross_attn_scale_shift_table",
            "([qk])_norm": r"norm_\1",
        }
    )

    def file_config(self, shapes: Shapes, metadata: Mapping[str, str]) -> Arguments:
        """What the header does not say is as in the released models."""
        said = json.loads(metadata.get("config", "{}")).get("transformer", {})
        if not (said.get("use_middle_indices_grid", True) and said.get("causal_temporal_positioning", True)):
            raise ValueError("its positions are not causal and centred, as those of LTX-2 are")
        heads, audio_heads = said.get("num_attention_heads", 32), said.get("audio_num_attention_heads", 32)
        caption, block = shapes.get("caption_projection.linear_1.weight"), "transformer_blocks.0"
        gated, modulated = (
            f"{block}.attn1.to_gate_logits.weight" in shapes,
            shapes[f"{block}.scale_shift_table"][0] == 9,
        )
        frames, height, width = said.get("positional_embedding_max_pos", (20, 2048, 2048))
        return {
            "num_layers": count_blocks(shapes, "transformer_blocks"),
            "num_attention_heads": heads,
            "attention_head_dim": shapes["proj_in.weight"][0] // heads,
            "cross_attention_dim": shapes[f"{block}.attn2.to_k.weight"][1],
            "audio_num_attention_heads": audio_heads,
            "audio_attention_head_dim": shapes["audio_proj_in.weight"][0] // audio_heads,
            "audio_cross_attention_dim": shapes[f"{block}.audio_attn2.to_k.weight"][1],
            "caption_channels": caption[1] if caption else said.get("caption_channels", 3840),
            "use_prompt_embeddings": bool(caption),
            "gated_attn": gated,
            "audio_gated_attn": gated,
            "cross_attn_mod": modulated,
            "audio_cross_attn_mod": modulated,
            "pos_embed_max_pos": frames,
            "base_height": height,
            "base_width": width,
            "audio_pos_embed_max_pos": said.get("audio_positional_embedding_max_pos", [20])[0],
            "rope_theta": said.get("positional_embedding_theta", 10000.0),
            "rope_type": said.get("rope_type", "split"),
            "rope_double_precision": said.get("frequencies_precision", "float64") == "float64",
            "timestep_scale_multiplier": said.get("timestep_scale_multiplier", 1000),
            "cross_attn_timestep_scale_multiplier": said.get("av_ca_timestep_scale_multiplier", 1000),
        }

    def follow_core(self, model: Any) -> None:
        for block in model.transformer_blocks:
            _hear_updated_video(block)

    def time_gates_as_core(self, model: Any, hooks: ExitStack, sigma: Tensor, audio_sigma: Tensor) -> None:
        """Each modality's gate goes by the other's noise level, while scale and shift go by its own, token by token."""
        factor = model.config.cross_attn_timestep_scale_multiplier / model.config.timestep_scale_multiplier
        gates = {model.av_cross_attn_video_a2v_gate: audio_sigma, model.av_cross_attn_audio_v2a_gate: sigma}
        for gate in gates:
            hooks.enter_context(gate.register_forward_pre_hook(lambda module, args: (gates[module] * factor,)))

    def from_core(
        self,
        config: Arguments,
        x: Sequence[Tensor],
        timestep: Sequence[Tensor],
        context: Tensor,
        attention_mask: Tensor | None = None,
        frame_rate: float = 25,
        denoise_mask: Tensor | None = None,
        audio_denoise_mask: Tensor | None = None,
        stg_self_attn_blocks: Sequence[int] = (),
        a2v_cross_attn: bool = True,
        v2a_cross_attn: bool = True,
    ) -> Arguments:
        """The two denoise masks are already in `timestep`."""
        if isinstance(x, Tensor) or len(x) != 2:
            raise InputError("LTX-2 needs a video and an audio latent here. Join them with LTXVConcatAVLatent.")
        if a2v_cross_attn != v2a_cross_attn:
            raise InputError("a2v_cross_attn and v2a_cross_attn can only be turned off together here.")
        video_time, audio_time = (time.flatten(1) if time.ndim > 1 else time for time in timestep)
        width = config["caption_channels" if config["use_prompt_embeddings"] else "cross_attention_dim"]
        return {
            "latents": x[0],
            "audio": x[1],
            "timestep": video_time * config["timestep_scale_multiplier"],
            "audio_timestep": audio_time * config["timestep_scale_multiplier"],
            "text": context[..., :width],
            "audio_text": context[..., width:],
            "mask": attention_mask,
            "fps": float(frame_rate),
            "stg_blocks": sorted(stg_self_attn_blocks),
            "isolate": not a2v_cross_attn,
            "core": True,
        }


def _hear_updated_video(block: Any) -> None:
    """In ComfyUI, audio attends to the video after this block's audio has changed it; in diffusers, before."""
    seen: dict[str, Tensor] = {}

    def note_gate(module: Any, args: Any, kwargs: Any) -> None:
        if kwargs["use_a2v_cross_attention"]:
            seen["gate"] = kwargs["temb_ca_gate"]

    def note_video(module: Any, args: Any, out: Tensor) -> None:
        seen["video"], seen["normed"] = args[0], out

    def update(module: Any, args: Any, out: Tensor) -> None:
        gate = block.video_a2v_cross_attn_scale_shift_table[4] + seen.pop("gate")
        seen.pop("normed").copy_(block.audio_to_video_norm.forward(seen.pop("video") + gate * out))

    block.register_forward_pre_hook(note_gate, with_kwargs=True)
    block.audio_to_video_norm.register_forward_hook(note_video)
    block.audio_to_video_attn.register_forward_hook(update)
