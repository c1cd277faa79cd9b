"""Sources on the Hugging Face hub, through its own client and cache."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import huggingface_hub as client
from huggingface_hub import HfUri, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from pyllama._base.progress import Progress, Report, reporting
from pyllama.errors import ModelError
from pyllama.sources import gguf_names, local
from pyllama.sources.origin import Address, Origin

_LISTING_TIMEOUT = 10.0  # seconds, after which the cache answers alone

_Listing = tuple[str, list[str], Exception | None]
_last_seen: dict[tuple[str | None, ...], _Listing] = {}


@contextmanager
def located(
    name: str, kind: str | None, progress: Progress, as_last_seen: bool
) -> Iterator[Address]:
    uri = _parse(name)
    path = uri.path_in_repo.rstrip("/") or _file_in_query(name)
    file, folder = (path, "") if gguf_names.is_gguf(path) else (None, path)
    if file and kind:
        raise ModelError(f"{name} is a file, and :{kind} goes only with a folder or a repository")
    with _explained(name):
        repository = _open(uri, folder, as_last_seen)
        try:
            yield Address(repository, file, kind, progress)
        except ModelError as error:
            if repository.unreachable is not None and not file:
                note = "(the hub cannot be reached, so only cached files were seen)"
                error.args = (f"{error} {note}",)
            raise


def _parse(place: str) -> HfUri:
    is_url = "://" in place or place.startswith(("huggingface.co/", "hf.co/"))
    try:
        text = place.strip() if is_url else f"hf://models/{place}"
        uri = client.parse_hf_uri(text, endpoint=client.constants.ENDPOINT)
    except ValueError as error:
        if not is_url:
            raise local.missing_path(place) from None
        raise ModelError(f"{place} is not the address of a model on the hub: {error}") from error
    if uri.type != "model":
        raise ModelError(f"{place} is the address of a {uri.type}, not of a model")
    return uri


def _file_in_query(url: str) -> str:
    """A repository's page names the file that was clicked in its query string."""
    return parse_qs(urlsplit(url).query).get("show_file_info", [""])[0]


@dataclass(frozen=True)
class _Repository:
    """One folder of a repository at one commit. Out of reach, it is what the cache holds."""

    id: str
    commit: str
    prefix: str
    all_files: Collection[str]
    unreachable: Exception | None = None
    is_one_model = True

    @cached_property
    def names(self) -> set[str]:
        inside = (file for file in self.all_files if file.startswith(self.prefix))
        return {file.removeprefix(self.prefix) for file in inside}

    @property
    def label(self) -> str:
        return f"{self.id}/{self.prefix}".rstrip("/")

    def version(self, descriptions: Sequence[str]) -> str:
        # Offline, a partly cached commit must not pass for the whole of it.
        return repr((self.commit, descriptions))

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        for name in names:
            if name not in self.names:
                raise self._lacks(name)
        wanted = [name for name in names if self._cached(name) is None]
        if wanted:
            with reporting(progress, f"Downloading {self.label}") as report:
                for index, name in enumerate(wanted):
                    self._download(name, _share(report, index, len(wanted)))
                report(1.0)
        return Path(str(self._cached(names[0]))).parents[names[0].count("/")]

    def at_hand(self, name: str) -> Path | None:
        return Path(path) if (path := self._cached(name)) else None

    def widened(self, name: str) -> tuple[Origin, str]:
        return replace(self, prefix=""), self.prefix + name

    def _cached(self, name: str) -> str | None:
        path = client.try_to_load_from_cache(self.id, self.prefix + name, revision=self.commit)
        return path if isinstance(path, str) else None

    def _download(self, name: str, report: Report) -> None:
        raised: list[BaseException] = []
        bar, path = _bar_for(report, raised), self.prefix + name
        try:
            client.hf_hub_download(self.id, path, revision=self.commit, tqdm_class=bar)
        except (RuntimeError, ValueError) as error:  # Xet's failures, and a file too large for HTTP
            raise ModelError(f"the hub did not deliver {self.label}/{name}: {error}") from error
        finally:
            if raised:
                raise raised[0]

    def _lacks(self, name: str) -> Exception:
        if self.unreachable is not None:
            return _not_cached(f"{self.label}/{name}", self.unreachable)
        there = ", ".join(gguf_names.models(self.names))
        hint = f". It has: {there}" if there else ""
        return ModelError(f"{self.label} has no file {name}{hint}")


def _open(uri: HfUri, folder: str, as_last_seen: bool) -> _Repository:
    key = (client.constants.ENDPOINT, client.constants.HF_HUB_CACHE, uri.id, uri.revision)
    if as_last_seen:
        commit, files, unreachable = _last_seen.get(key) or _list(uri)
    else:
        commit, files, unreachable = _last_seen[key] = _list(uri)
    if folder in files:
        raise ModelError(
            f"{uri.id}/{folder} is no GGUF file. For a safetensors model, name its folder"
        )
    return _Repository(uri.id, commit, f"{folder}/" if folder else "", files, unreachable)


def _list(uri: HfUri) -> _Listing:
    """The commit and its files, and the reason if they come from the cache.

    As in the client, what is cached outlives an expired token or a repository's removal.
    """
    try:
        return *_list_online(uri), None
    except errors.RevisionNotFoundError:
        raise
    except (errors.OfflineModeIsEnabled, httpx.HTTPError) as error:
        # Its traceback would keep the caller's frames alive.
        return *_list_cached(uri, error), error.with_traceback(None)


def _list_online(uri: HfUri) -> tuple[str, list[str]]:
    try:
        info = client.model_info(uri.id, revision=uri.revision, timeout=_LISTING_TIMEOUT)
    except (ValueError, TypeError, KeyError):  # such as a network's sign-in page
        info = None
    if info is None or not info.sha:
        raise httpx.DecodingError(f"what {client.constants.ENDPOINT} sent is no list of files")
    if info.sha != _cached_commit(uri):
        # This notes the commit in the cache, for when the hub is out of reach. It has no timeout.
        client.resolve_revision(uri.id, revision=uri.revision)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _cached_commit(uri: HfUri) -> str | None:
    try:
        return client.resolve_revision(
            uri.id, revision=uri.revision, local_files_only=True
        ).resolved
    except errors.RevisionResolutionError:
        return None


def _list_cached(uri: HfUri, unreachable: Exception) -> tuple[str, list[str]]:
    try:
        found = client.snapshot_download(
            uri.id, revision=uri.revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        raise _not_cached(f"{uri.id} is no local path. It", unreachable) from unreachable
    snapshot = Path(found)
    files = (file for file in snapshot.rglob("*") if file.is_file())
    return snapshot.name, [file.relative_to(snapshot).as_posix() for file in files]


def _not_cached(subject: str, unreachable: Exception) -> Exception:
    if isinstance(unreachable, errors.RepositoryNotFoundError):
        return copy.copy(unreachable)  # to be explained
    offline = isinstance(unreachable, errors.OfflineModeIsEnabled)
    reason = "HF_HUB_OFFLINE is set" if offline else str(unreachable) or repr(unreachable)
    return ModelError(f"{subject} is not in the cache, and the hub cannot be reached: {reason}")


@contextmanager
def _explained(place: str) -> Iterator[None]:
    """Turn the client's errors into ours."""
    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{place} is gated: accept its terms on its page, then {login}") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{place}: no such file or folder, and no such repository on the hub. "
            f"If it is a private one, {login}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{place}: the repository has no such branch, tag or commit") from error
    except (httpx.HTTPError, errors.EntryNotFoundError, errors.RevisionResolutionError) as error:
        # For most failures the client says only to check the connection, and chains the cause.
        is_vague = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        cause = error.__cause__ if is_vague else error
        raise ModelError(
            f"{place} is no local path, and the hub did not deliver it: {cause}"
        ) from error


def _share(report: Report, index: int, count: int) -> Report:
    return lambda fraction: report((index + fraction) / count)


def _bar_for(report: Report, raised: list[BaseException]) -> type[tqdm]:
    """A silent bar. What `report` raises is also kept, since Xet calls it from a thread of its own."""

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**{**options, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            try:
                if self.total and not raised:
                    report(min(self.n / self.total, 1.0))
            except BaseException as error:
                raised.append(error)
                raise

        # Given these two, the client opens no second bar for the bytes on the wire.
        def update_transfer(self, n: float) -> None: ...

        def set_transfer_postfix_str(self, text: str, refresh: bool = False) -> None: ...

    return Bar
