"""Downloads files of a Hub repository into huggingface_hub's cache. A file that is there already is not fetched.

huggingface_hub cannot be interrupted while it waits for the network. It works in a thread that a cancel leaves behind.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from ...common.errors import Cancelled, InputError

log = logging.getLogger(__name__)
Progress = Callable[[int, int], None]  # hears of bytes done and in all, and may raise Cancelled
_TELL_SECONDS = 0.1


def _advice(repository: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # it only says that the cache could not stand in
        error = error.__cause__ or errors.OfflineModeIsEnabled()
    again = "queue the job again. The files that were finished are kept."
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is a gated model. Accept its licence on its page at the Hub, and run: hf auth login"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"The Hub has no public model named {repository}. Check the spelling. For a private one, log in first."
    if isinstance(error, errors.EntryNotFoundError):
        return (
            f"{repository} is not in diffusers' format. Look for a version whose name ends in Diffusers, or put its "
            "single file in models/diffusion_models and use Lockstep Load Diffusion Model."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repository} has not been downloaded, and downloads are off. Start ComfyUI without HF_HUB_OFFLINE."
    if isinstance(error, errors.HfHubHTTPError):
        return f"The Hub answered with error {error.response.status_code} for {repository}. Wait a while, and {again}"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return (
            f"{repository} cannot be saved: {error.strerror}. Mend that, or set HF_HOME to another folder, and {again}"
        )
    if "Timeout" in type(error).__name__:  # the errors of the HTTP clients and of Xet share no base
        return f"The download of {repository} has stalled. Check your connection, and {again}"
    return f"The connection to the Hub failed while fetching {repository}. Check it and any proxy, and {again}"


def _fetch(repository: str, download: Callable[[], object], tell: Callable[[], None]) -> str:
    """Calls `tell` while it waits, and gives the download's path."""
    result: Future[object] = Future()

    def work() -> None:
        try:
            result.set_result(download())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name="Lockstep's download", daemon=True).start()
    while wait([result], _TELL_SECONDS).not_done:
        tell()
    if error := result.exception():
        log.info("The Hub did not give %s: %r", repository, error)
        raise InputError(_advice(repository, error))
    return str(result.result())


def fetch_file(repository: str, name: str, progress: Progress | None) -> Path:
    """Without `progress`, the Hub is not asked."""
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, repository, name, local_files_only=not progress)
    return Path(_fetch(repository, download, partial(progress, 0, 1) if progress else lambda: None))


def fetch_matching(repository: str, wanted: Sequence[str], unwanted: Sequence[str], progress: Progress) -> None:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    done, total = 0, 1  # there is one bar for the bytes received and one for those written
    is_over = False

    class Bar(tqdm):
        def __init__(self, name: str = "", **settings: float | str | bool) -> None:
            super().__init__(**settings | {"disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            """The job's own progress bar shows it."""

        def update(self, n: float | None = 1) -> None:
            nonlocal done, total
            if is_over:
                raise Cancelled
            super().update(n)
            if self.unit == "B" and self.total:
                total = max(total, int(self.n), int(self.total))
                done = max(done, int(self.n))

    download = partial(
        snapshot_download, repository, allow_patterns=[*wanted], ignore_patterns=[*unwanted], tqdm_class=Bar
    )
    try:
        _fetch(repository, download, lambda: progress(done, total))
    finally:
        is_over = True
    if done:
        progress(done, total)
