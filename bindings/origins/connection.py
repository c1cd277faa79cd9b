"""An HTTP client with the installer's proxy, certificates, trusted hosts and credentials."""

import os
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import PyPIClient

from bindings import BuildError
from bindings.origins.installer import Settings, is_on, without_secrets


def client_for(settings: Settings, indexes: list[str]) -> PyPIClient:
    trusted = settings.get("trusted-host", "").split()
    proxy = _with_scheme(settings.get("proxy"))
    from_environment = not is_on(settings, "no-proxy-env")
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
        raise BuildError(without_secrets(message)) from None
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
