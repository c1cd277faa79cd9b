"""The settings of the installer that runs this build: pip's, or uv's under pip's names."""

import ast
import os
import re
import subprocess
import sys
from collections import defaultdict

import httpx2
from unearth import PackageFinder

from bindings import BuildError

Settings = dict[str, str]
_UV_VARIABLES = {
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "client-cert": "SSL_CLIENT_CERT",
    "timeout": "UV_HTTP_TIMEOUT",
    "retries": "UV_HTTP_RETRIES",
}


def read() -> Settings:
    return _pip_settings() | (_uv_settings() if "UV" in os.environ else {})


def indexes_of(settings: Settings) -> list[str]:
    if is_on(settings, "no-index"):
        return []
    main = settings.get("index-url") or PackageFinder().sources[0]["url"]
    return [*settings.get("extra-index-url", "").split(), main]


def is_on(settings: Settings, name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "y", "yes", "t", "true", "on")


def without_secrets(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://***@", text)


def _pip_settings() -> Settings:
    command = [sys.executable, "-m", "pip", "config", "list"]
    # The list goes through pip's log, so these would silence it or add to it.
    quiet = {"PIP_QUIET": "0", "PIP_VERBOSE": "0", "PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(command, env=os.environ | quiet, capture_output=True, encoding="utf-8")
    if result.returncode:
        output = (result.stderr + result.stdout).strip()
        raise BuildError(without_secrets(f"pip could not list its settings: {output}"))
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
