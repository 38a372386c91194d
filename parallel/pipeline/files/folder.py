"""A diffusers folder, read from its JSON files alone. Finds `demo`, and downloads a Hub id."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import InputError
from ...common.package import ROOT
from .fields import Fields, incomplete
from .hub import Progress, fetch_file, fetch_matching

DEMO = ROOT / "demo" / "model"
_WITH_WEIGHTS = (
    *("transformer", "transformer_2", "text_encoder", "text_encoder_2", "image_encoder"),
    *("vae", "audio_vae", "vocoder", "connectors", "latent_upsampler"),
)
_WEIGHTLESS = ("scheduler", "tokenizer", "tokenizer_2", "processor", "image_processor")
_VARIANTS = ("fp16", "bf16")  # taken, in this order, only where a component has no plain files


@dataclass(frozen=True)
class Folder:
    path: Path
    index: Fields

    @classmethod
    def open(cls, path: Path | str) -> "Folder":
        return cls(Path(path), Fields.read(Path(path) / "model_index.json"))

    @property
    def pipeline(self) -> str:
        return self.index["_class_name"]

    @property
    def components(self) -> list[str]:
        """Those that a family may use. Others, such as a prompt enhancer, are neither checked nor downloaded."""
        listed = [name for name, entry in self.index.items() if isinstance(entry, list) and entry and entry[0]]
        return [name for name in listed if name in _WITH_WEIGHTS + _WEIGHTLESS]

    def config(self, component: str) -> Fields:
        kind = component.removesuffix("_2")
        name = f"{kind}_config.json" if kind in ("scheduler", "tokenizer") else "config.json"
        return Fields.read(self.path / component / name)

    def stem(self, component: str) -> str:
        """How the component's library names its weights."""
        of_transformers = component in self.components and self.index[component][0] == "transformers"
        return "model" if of_transformers or "encoder" in component else "diffusion_pytorch_model"

    def entry(self, component: str, variant: str | None) -> Path | None:
        """The weights, or their index, that the component's library would open."""
        stem = self.stem(component)
        tag = f".{variant}" if variant else ""
        single = f"{stem}{tag}.safetensors"
        index = f"{stem}.safetensors.index{tag}.json"
        names = (single, index) if stem == "model" else (index, f"{stem}.safetensors{tag}.index.json", single)
        return next(filter(Path.is_file, (self.path / component / name for name in names)), None)

    def variant(self, component: str) -> str | None:
        return next((variant for variant in (None, *_VARIANTS) if self.entry(component, variant)), None)

    def files(self, component: str) -> list[Path]:
        """The component's weights."""
        folder = self.path / component
        stem = self.stem(component)
        entry = self.entry(component, self.variant(component))
        if not entry:
            raise incomplete(
                f"{folder} has no .safetensors file named {stem}.safetensors, and no {stem}.safetensors.index.json, "
                "which are the names that model_index.json calls for"
            )
        if entry.suffix == ".safetensors":
            return [entry]
        index = Fields.read(entry)
        shards = sorted(set(map(str, index["weight_map"].values())))
        if not shards or any(Path(name).name != name for name in shards):
            raise index.wrong("weight_map", "a table of tensors and of files in that folder")
        if missing := [name for name in shards if not (folder / name).is_file()]:
            raise incomplete(f"{folder / missing[0]} is missing, and {entry.name} lists it")
        return [folder / name for name in shards]

    def check_complete(self, needed: tuple[str, ...]) -> None:
        for name in dict.fromkeys([*needed, *self.components]):
            if name not in self.components:
                raise incomplete(f"{self.index.path} has no {name}")
            if not (self.path / name).is_dir():
                raise incomplete(f"{self.path} has no {name}, which model_index.json lists")
            if "processor" not in name:
                self.config(name)
            if name in _WITH_WEIGHTS:
                self.files(name)


def model_name(path: Path) -> str:
    """What the user calls a single file, or the model that a transformer's folder belongs to."""
    if path.suffix:
        return path.name
    folder = path.parent
    name = "demo" if folder == DEMO else folder.name
    if folder.parent.name == "snapshots":  # in the Hub's cache, as models--owner--name/snapshots/revision
        name = folder.parents[1].name.removeprefix("models--").replace("--", "/")
    return name if path.name == "transformer" else f"{name} ({path.name})"


def hub_id(text: str) -> str | None:
    """`owner/name`, also from a pasted address of the model's page."""
    match = re.fullmatch(r"(?:https?://(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:/|/tree/main/?)?", text.strip())
    return match[1] if match and ".." not in match[1] else None


def find_folder(model: str, progress: Progress | None) -> Folder:
    """`progress` hears of a download's bytes. Without it, a Hub id must have been downloaded already."""
    if model.lower() == "demo":
        return Folder.open(DEMO)
    path = Path(model.removeprefix("hub:")).expanduser()
    if not model.startswith("hub:") and model and path.exists():
        if path.is_file() and path.name != "model_index.json":
            raise InputError(f"{path} is a single file. Use Lockstep Load Diffusion Model for those.")
        return Folder.open((path.parent if path.is_file() else path).absolute())
    if repository := hub_id(model.removeprefix("hub:")):
        return _download(repository, progress)
    raise InputError(f"The model {model!r} is not a folder, a Hub id such as owner/name, or demo.")


def _download(repository: str, progress: Progress | None) -> Folder:
    """Fetches the components' JSON, vocabularies and one set of safetensors: no code, pickle or single-file copy."""
    folder = Folder.open(fetch_file(repository, "model_index.json", progress).parent)
    if not progress:
        return folder
    names = [*folder.components, "latent_upsampler"]
    stems = {name: f"{name}/{folder.stem(name)}" for name in names if name in _WITH_WEIGHTS}
    wanted = [f"{name}/*.{kind}" for name in names for kind in ("json", "txt", "model", "jinja")]
    wanted += [f"{stem}{shard}.safetensors" for stem in stems.values() for shard in ("", "-*")]
    fetch_matching(repository, wanted, ["*.*.safetensors"], progress)
    lacking = [name for name in stems if (folder.path / name).is_dir() and not folder.entry(name, None)]
    for variant in _VARIANTS:
        if lacking:
            fetch_matching(repository, [f"{stems[name]}*.{variant}*.safetensors" for name in lacking], [], progress)
        lacking = [name for name in lacking if not folder.entry(name, variant)]
    return folder
