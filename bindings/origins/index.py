"""Downloads one source distribution from the user's package indexes, and runs none of it.

`pip download` would run the archive's build backend to read its metadata, so pip is asked only for
its settings.
"""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import cast

import httpx2
from unearth import Link, PackageFinder
from unearth.fetchers import Fetcher, PyPIClient

from bindings import BuildError
from bindings.origins import installer
from bindings.origins.connection import client_for


def download(requirement: str, sha256: str | None, target: Path) -> str:
    """Save the first file that has this hash, or with none the first found, and return its hash."""
    settings = installer.read()
    indexes = installer.indexes_of(settings)
    links = [os.path.expanduser(link) for link in settings.get("find-links", "").split()]  # noqa: PTH111
    failures: dict[str, str] = {}
    with client_for(settings, indexes) as client:
        session = cast(Fetcher, client)  # unearth's own client does not quite fit its protocol
        finders = {url: PackageFinder(session, find_links=[url]) for url in links}
        finders |= {url: PackageFinder(session, index_urls=[url]) for url in indexes}
        for attempt in range(int(settings.get("retries", 5)) + 1):
            if not finders:
                break
            time.sleep(attempt / 2)
            for place, finder in list(finders.items()):
                try:
                    return _save(client, _find(finder, requirement), sha256, target)
                except httpx2.TransportError as error:
                    failures[place] = f"{type(error).__name__}: {error}"
                except (BuildError, ValueError, httpx2.HTTPError, httpx2.InvalidURL) as error:
                    failures[place] = str(error)
                    del finders[place]  # it would answer the same again
    reasons = "".join(f"\n  {place}: {reason}" for place, reason in failures.items())
    raise BuildError(
        installer.without_secrets(f"No index gave {requirement}.{reasons or ' no-index is set.'}")
        + "\nName an index in pip's configuration, PIP_INDEX_URL or, under uv, UV_DEFAULT_INDEX: "
        "options on the installer's command line do not reach a build."
    )


def _find(finder: PackageFinder, requirement: str) -> Link:
    # The hash is all that must fit: this Python will never run the package.
    finder.ignore_compatibility = True
    with _complaints() as complaints:
        for package in finder.find_matches(requirement, allow_yanked=True):
            if package.link.filename.endswith(".tar.gz"):
                return package.link
        reasons = " ".join(record.getMessage() for record in complaints)
    raise BuildError(reasons or "It has no such source distribution.")


@contextmanager
def _complaints() -> Iterator[list[logging.LogRecord]]:
    """unearth only logs why it skipped an index, such as a refused password."""
    logger, handler = logging.getLogger("unearth"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _save(client: PyPIClient, link: Link, sha256: str | None, target: Path) -> str:
    digest = hashlib.sha256()
    # Some servers label a .tar.gz as compressed in transit, and decoding it would change its hash.
    headers = {"Accept-Encoding": "identity"}
    with client.get_stream(link.normalized, headers=headers) as response, target.open("wb") as file:
        if response.is_error:
            failure = httpx2.NetworkError if response.is_server_error else BuildError
            raise failure(f"{link.filename} was answered with status {response.status_code}.")
        for chunk in response.iter_raw():
            digest.update(chunk)
            file.write(chunk)
    found = digest.hexdigest()
    if sha256 not in (None, found):
        raise BuildError(f"The SHA-256 of {link.filename} is {found}, and pin.toml says {sha256}.")
    return found
