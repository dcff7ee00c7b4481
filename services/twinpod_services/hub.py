"""Finds a model's folder, downloading from the Hugging Face Hub only the files that are wanted."""

import glob
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,  # the root of the errors of whichever HTTP client this release uses
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from twinpod_services.errors import FatalError

# Picks the wanted files from a repository's listing.
Selection = Callable[[list[str]], Iterable[str]]


def find_model(
    model: str, select: Selection, download_dir: Path | None, revision: str | None
) -> Path:
    """A folder is used as it is. A cached model needs no network."""
    try:
        if (folder := Path(model).expanduser()).is_dir():
            return folder.resolve()
        return _download(model, select, download_dir, revision)
    except (HFValidationError, HTTPError, OSError) as error:
        raise FatalError(_explain(model, error)) from error


def _download(
    model: str, select: Selection, download_dir: Path | None, revision: str | None
) -> Path:
    # Fetching any one file settles the revision, from the cache if need be, and caches its listing.
    with disable_progress_bars():
        folder = Path(
            snapshot_download(
                model, revision=revision, allow_patterns="config.json", cache_dir=download_dir
            )
        )
    try:
        listing = get_cached_repo_tree(model, revision=folder.name, cache_dir=download_dir)
    except CachedRepoTreeNotFoundError:
        return folder  # Offline, with a cache that another program filled.

    wanted = select([file.path for file in listing])
    if missing := [glob.escape(name) for name in wanted if not (folder / name).exists()]:
        snapshot_download(
            model, revision=folder.name, allow_patterns=missing, cache_dir=download_dir
        )
    return folder


def _explain(model: str, error: BaseException) -> str:
    # The library reports most of the Hub's refusals as a cache miss, caused by the refusal.
    answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    if isinstance(answer, GatedRepoError):
        return (
            f"{model} is gated: ask for access at https://huggingface.co/{model}, "
            "then set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(answer, RevisionNotFoundError):
        return f"{model} has no such --revision"
    if isinstance(error, HFValidationError):
        return f"{model} is neither a folder nor a Hub name such as organization/model"
    if isinstance(answer, HfHubHTTPError) and answer.response.status_code in (401, 403, 404):
        return (
            f"{model} is neither a folder nor a model on the Hub: "
            "check the name, and set HF_TOKEN if the model is private"
        )
    if isinstance(error, LocalEntryNotFoundError):
        return (
            f"{model} is not a folder, is not fully cached, and cannot be downloaded: "
            "the Hub is out of reach, or HF_HUB_OFFLINE is set"
        )
    return f"cannot download {model}: {' '.join(str(error).split())}"
