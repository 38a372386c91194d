"""Downloads files of a Hub repository into huggingface_hub's cache. A file that is there already is not fetched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import InputError, LockstepError

Progress = Callable[[int, int], None]  # hears of bytes done and in all, and may raise Cancelled


@contextmanager
def _asking(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except LockstepError:
        raise
    except GatedRepoError:
        raise InputError(
            f"{repository} is a gated model. Accept its licence on its page at the Hub, and run: hf auth login"
        ) from None
    except Exception as error:  # those of the HTTP client and of Xet share no base
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{repository} is not a folder here, and the Hub did not give it as a diffusers model: {cause} "
            "For a private model, run: hf auth login"
        ) from None


def fetch_file(repository: str, name: str, offline: bool) -> Path:
    from huggingface_hub import hf_hub_download

    with _asking(repository):
        return Path(hf_hub_download(repository, name, local_files_only=offline))


def fetch_matching(repository: str, wanted: Sequence[str], unwanted: Sequence[str], progress: Progress) -> None:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    most = 0  # there is one bar for the bytes received and one for those written

    class Bar(tqdm):
        def __init__(self, name: str = "", **settings: float | str | bool) -> None:
            super().__init__(**settings | {"disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            """The job's own progress bar shows it."""

        def update(self, n: float | None = 1) -> None:
            nonlocal most
            super().update(n)
            if self.unit == "B" and self.total:
                most = max(most, int(self.n))
                progress(most, max(most, int(self.total)))

    with _asking(repository):
        snapshot_download(repository, allow_patterns=list(wanted), ignore_patterns=list(unwanted), tqdm_class=Bar)
