"""A repository on the Hugging Face hub, at one commit. Its client is imported on first use, since that is slow."""

import contextlib
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from ..errors import Error, one_line
from ..files import cache_folder, write_bytes
from ..onnx_model.read import external_locations
from .repository import Repository

logger = logging.getLogger(__name__)


class _Listing(msgspec.Struct):
    commit: str
    files: list[str]


@dataclass(frozen=True)
class HubRepository(Repository):
    """`folder` is the snapshot in Hugging Face's cache. Files arrive on first use."""

    id: str
    revision: str | None  # as it was asked for
    commit: str
    files: tuple[str, ...]

    def __str__(self) -> str:
        return f"Hugging Face repository {self.id}"

    def has(self, name: str) -> bool:
        return name in self.files

    def names_in(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self.files if PurePosixPath(name).parent == PurePosixPath(subfolder))

    def path(self, name: str) -> Path:
        return _download(self.id, name, self.commit)

    def onnx_path(self, name: str) -> Path:
        path = self.path(name)
        for location in external_locations(path):
            if not self.has(data := str(PurePosixPath(name).parent / location)):
                raise Error(f"{self} lacks {data}, which holds weights of {name}")
            self.path(data)
        return path


def open_on_hub(repository: str, revision: str | None) -> HubRepository:
    listing = _listing(repository, revision)
    first = next((name for name in listing.files if name in ("config.json", "modules.json")), None)
    first = first or next((name for name in listing.files if name.lower().endswith(".onnx")), None)
    if first is None:
        raise Error(f"Hugging Face repository {repository} has no ONNX file, and no config.json of a checkpoint")
    snapshot = _download(repository, first, listing.commit).parents[first.count("/")]
    return HubRepository(snapshot, repository, revision, listing.commit, tuple(listing.files))


def _listing(repository: str, revision: str | None) -> _Listing:
    """The hub's list of files. It is stored, since the cache cannot tell an absent file from one not fetched."""
    from huggingface_hub import constants, errors, model_info

    stored = cache_folder() / "hub" / f"{hashlib.sha256(f'{repository} {revision}'.encode()).hexdigest()[:24]}.json"
    try:
        info = model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        if isinstance(error, errors.RevisionNotFoundError):
            raise Error(f"Hugging Face repository {repository} has no branch, tag or commit {revision!r}") from None
        logger.info("looking for %s in the cache, since %s", repository, _why_not(error))
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(stored.read_bytes(), type=_Listing)
        return _listing_of_whole_download(repository, revision, error)
    listing = _Listing(info.sha or "", [file.rfilename for file in info.siblings or ()])
    with contextlib.suppress(Error):  # a cache that cannot be written costs only the offline runs
        write_bytes(stored, msgspec.json.encode(listing))
    return listing


def _listing_of_whole_download(repository: str, revision: str | None, failure: Exception) -> _Listing:
    """The list that `hf download` leaves, if it has left one."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    config = None
    with contextlib.suppress(ValueError):  # not a valid id
        config = try_to_load_from_cache(repository, "config.json", revision=revision)
    if not isinstance(config, str):
        raise Error(f"{repository} is no file or folder here, and on Hugging Face {_why_not(failure)}") from None
    snapshot = Path(config).parent
    try:
        tree = get_cached_repo_tree(repository, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        cause = f"the cache may hold only a part of {repository}, and on Hugging Face {_why_not(failure)}"
        raise Error(f"{cause}; if you know that it is whole, give the folder {snapshot}") from None
    return _Listing(snapshot.name, [file.path for file in tree])


def _download(repository: str, name: str, commit: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=commit))
    except Exception as error:
        raise Error(f"cannot download {name} of {repository}: on Hugging Face {_why_not(error)}") from None


def _why_not(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on its page, and log in with `hf auth login` or HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "there is no such model; check the spelling, or if it is private, log in with `hf auth login` or HF_TOKEN"
        )
    if constants.HF_HUB_OFFLINE:
        return "nothing is looked up while HF_HUB_OFFLINE is set; unset it for one run"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the request failed: {one_line(error, 300)}"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    return f"it cannot be reached ({one_line(cause, 150)}); check the network, and the room on the disk"
