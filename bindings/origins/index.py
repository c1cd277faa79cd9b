"""Downloads one source distribution from the user's package indexes, and runs none of it.

`pip download` would run the archive's build backend to read its metadata, so pip is asked only for
its settings.
"""

import ast
import hashlib
import logging
import os
import re
import ssl
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import cast

import httpx2
from unearth import Link, PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient

from bindings import BuildError

# Under pip's names for them.
Settings = dict[str, str]
_UV_VARIABLES = {
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "client-cert": "SSL_CLIENT_CERT",
    "timeout": "UV_HTTP_TIMEOUT",
    "retries": "UV_HTTP_RETRIES",
}


def download(requirement: str, sha256: str | None, target: Path) -> str:
    """Save the first file that has this hash, or with none the first found, and return its hash."""
    settings = _pip_settings() | (_uv_settings() if "UV" in os.environ else {})
    indexes = _indexes(settings)
    links = [os.path.expanduser(link) for link in settings.get("find-links", "").split()]  # noqa: PTH111
    failures: dict[str, str] = {}
    with _client(settings, indexes) as client:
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
        _without_secrets(f"No index gave {requirement}.{reasons or ' no-index is set.'}")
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


def _pip_settings() -> Settings:
    command = [sys.executable, "-m", "pip", "config", "list"]
    # The list goes through pip's log, so these would silence it or add to it.
    quiet = {"PIP_QUIET": "0", "PIP_VERBOSE": "0", "PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(command, env=os.environ | quiet, capture_output=True, encoding="utf-8")
    if result.returncode:
        output = (result.stderr + result.stdout).strip()
        raise BuildError(_without_secrets(f"pip could not list its settings: {output}"))
    settings: Settings = {}
    for section in ("global", "install", "download", ":env:"):  # each overrides those before
        for name, text in re.findall(rf"^{section}\.([\w-]+)=(.*)$", result.stdout, re.MULTILINE):
            if value := ast.literal_eval(text):
                settings["timeout" if name == "default-timeout" else name] = value
    return settings


def _uv_settings() -> Settings:
    given = defaultdict(str, os.environ)
    settings = {option: given[name] for option, name in _UV_VARIABLES.items()}
    settings["find-links"] = settings["find-links"].replace(",", " ")
    settings["index-url"] = _uv_index(given["UV_DEFAULT_INDEX"] or given["UV_INDEX_URL"])
    extra = given["UV_INDEX"].split() + given["UV_EXTRA_INDEX_URL"].split()
    settings["extra-index-url"] = " ".join(map(_uv_index, extra))
    return {option: value for option, value in settings.items() if value}


def _uv_index(entry: str) -> str:
    """An index given as NAME=URL takes its credentials from variables with that name."""
    if not (named := re.fullmatch(r"([\w.-]+)=(.+)", entry)):
        return entry
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", named[1]).upper()
    user, password = (os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if not (user or password):
        return named[2]
    return str(httpx2.URL(named[2], username=user, password=password))


def _indexes(settings: Settings) -> list[str]:
    if _is_on(settings, "no-index"):
        return []
    main = settings.get("index-url") or PackageFinder().sources[0]["url"]
    return [*settings.get("extra-index-url", "").split(), main]


def _client(settings: Settings, indexes: list[str]) -> PyPIClient:
    trusted = settings.get("trusted-host", "").split()
    proxy = _with_scheme(settings.get("proxy"))
    from_environment = not _is_on(settings, "no-proxy-env")
    try:
        unverified = _with_client_certificate(httpx2.create_ssl_context(verify=False), settings)
        # unearth's own transport for a trusted host would go around the proxy.
        mounts = {
            f"{scheme}://{host}": httpx2.HTTPTransport(
                verify=unverified,
                proxy=proxy or (_system_proxy(scheme, host) if from_environment else None),
            )
            for host in trusted
            for scheme in ("http", "https")
        }
        client = PyPIClient(
            trusted_hosts=trusted,
            verify=_with_client_certificate(_authorities(settings), settings),
            proxy=proxy,
            mounts=mounts,
            trust_env=from_environment,
            timeout=float(settings.get("timeout", 30)),
            follow_redirects=True,
        )
    except (ValueError, httpx2.InvalidURL) as error:
        message = f"The setting of a proxy, a trusted host or the timeout is not valid: {error}"
        raise BuildError(_without_secrets(message)) from None
    # A build has no terminal to ask at.
    client.auth = MultiDomainBasicAuth(prompting=False, index_urls=indexes)
    return client


def _system_proxy(scheme: str, host: str) -> str | None:
    proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    return _with_scheme(proxies.get(scheme) or proxies.get("all"))


def _with_scheme(proxy: str | None) -> str | None:
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _authorities(settings: Settings) -> ssl.SSLContext:
    context = httpx2.create_ssl_context()
    variables = (os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    for name in filter(None, (settings.get("cert"), *variables)):
        with _certificate(name) as path:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
    return context


def _with_client_certificate(context: ssl.SSLContext, settings: Settings) -> ssl.SSLContext:
    if name := settings.get("client-cert"):
        with _certificate(name) as path:
            context.load_cert_chain(path)
    return context


@contextmanager
def _certificate(name: str) -> Iterator[Path]:
    try:
        yield Path(name).expanduser()
    except OSError as error:  # which does not name the file
        raise BuildError(f"The certificate {name} could not be loaded: {error}.") from None


def _is_on(settings: Settings, name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "y", "yes", "t", "true", "on")


def _without_secrets(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://***@", text)
