"""A diffusers folder, read from its JSON files alone. Finds `demo`, and downloads a Hub id."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import InputError
from ..common.loose import Config

DEMO = Path(__file__).parents[2] / "demo" / "model"
_UNUSED = ("prompt_enhancer", "duration_head")


def _read_json(path: Path) -> Config:
    try:
        content = json.loads(path.read_bytes())
    except OSError:
        raise InputError(f"The model folder is incomplete: {path} is missing.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Download it again.")
    return content


@dataclass(frozen=True)
class Folder:
    path: Path
    index: Config

    @classmethod
    def open(cls, path: Path | str) -> "Folder":
        return cls(Path(path), _read_json(Path(path) / "model_index.json"))

    @property
    def pipeline(self) -> str:
        return str(self.index.get("_class_name"))

    @property
    def components(self) -> list[str]:
        listed = [name for name, entry in self.index.items() if isinstance(entry, list) and entry and entry[0]]
        return [name for name in listed if name.isidentifier() and name[0] != "_" and name not in _UNUSED]

    def config(self, component: str) -> Config:
        kind = component.removesuffix("_2")
        name = f"{kind}_config.json" if kind in ("scheduler", "tokenizer") else "config.json"
        return _read_json(self.path / component / name)

    def files(self, component: str) -> list[Path]:
        """The component's weights."""
        folder = self.path / component
        # The shortest name is the one with no variant, such as .fp16, in it.
        if indexes := sorted(folder.glob("*.safetensors.index*.json"), key=lambda path: len(path.name)):
            shards = _read_json(indexes[0]).get("weight_map", {}).values()
            files = [folder / Path(name).name for name in sorted(set(shards))]
        else:
            files = sorted(folder.glob("*.safetensors"), key=lambda path: len(path.name))[:1]
            if files and re.search(r"-\d+-of-\d+", files[0].name):
                raise InputError(f"The model folder is incomplete: {folder} has shards but no .index.json.")
        if not files:
            raise InputError(f"The model folder is incomplete: {folder} has no .safetensors file.")
        if missing := [file for file in files if not file.is_file()]:
            raise InputError(f"The model folder is incomplete: {missing[0]} is missing.")
        return files

    def check_complete(self, needed: tuple[str, ...]) -> None:
        for name in dict.fromkeys([*needed, *self.components]):
            if name not in self.components or not (self.path / name).is_dir():
                raise InputError(f"The model folder is incomplete: {self.path} has no {name}.")
            if not re.search("tokenizer|processor|extractor", name):
                self.config(name)
                if name != "scheduler":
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


def find_folder(model: str, progress: Callable[[int, int], None] | None) -> Folder:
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


def _download(repository: str, progress: Callable[[int, int], None] | None) -> Folder:
    """Fetches the components' JSON, vocabularies and safetensors: no code, no pickle and no single-file copy."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from tqdm.auto import tqdm

    class Bar(tqdm):
        def __init__(self, name: str = "", **settings: float | str | bool) -> None:
            super().__init__(**settings | {"disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            """The job's own progress bar shows it."""

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if progress and self.unit == "B" and self.total:
                progress(int(self.n), int(self.total))

    try:
        folder = Folder.open(
            Path(hf_hub_download(repository, "model_index.json", local_files_only=not progress)).parent
        )
        if not progress:
            return folder
        kinds = ("json", "txt", "model", "jinja", "safetensors")
        wanted = [f"{name}/*.{kind}" for name in (*folder.components, "latent_upsampler") for kind in kinds]
        variants = ["*.fp16.*", "*.fp16-*", "text_encoder*/diffusion_pytorch_model*"]
        snapshot_download(repository, allow_patterns=wanted, ignore_patterns=variants, tqdm_class=Bar)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{repository} is not a folder here, and the Hub did not give it as a diffusers model: "
            f"{str(error).strip().splitlines()[0]} For a gated model, accept its licence and run: hf auth login"
        ) from None
    return folder
