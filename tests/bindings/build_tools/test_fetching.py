"""The sdist origin, against indexes and proxies that are served here on loopback."""

import base64
import dataclasses
import hashlib
import io
import os
import ssl
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import trustme

from bindings import BuildError, vendor
from bindings.origins import index
from bindings.pin import Pin

NAME = "carrier-1.0.tar.gz"
TOP = "carrier-1.0/vendor/llama.cpp"
FILES = {"LICENSE": "Made up\n", "include/llama.h": "int f(void);\n", "ui/app/ui.h.in": "\n"}


def archive(extra=()):
    members = {f"{TOP}/{name}": text for name, text in FILES.items()} | dict(extra)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(text, str):
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
            else:
                member.type, member.linkname = tarfile.SYMTYPE, str(text)
                tar.addfile(member)
    return packed.getvalue()


SDIST = archive()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, path = self.server, urlsplit(self.path).path  # a proxy is sent the whole URL
        site.asked.append(self.path)
        if site.login and self.headers["Authorization"] != f"Basic {site.login}":
            self.answer(401)
        elif path == "/simple/carrier/" and site.sdist:
            names = ["carrier-1.0-py3-none-any.whl", "carrier-2.0.tar.gz", NAME]
            page = "".join(f'<a href="/moved/{name}">{name}</a>' for name in names)
            self.answer(200, page.encode(), {"Content-Type": "text/html"})
        elif path == f"/moved/{NAME}":
            self.answer(302, headers={"Location": f"/files/{NAME}"})
        elif path != f"/files/{NAME}":
            self.answer(404)
        elif site.faults:
            self.answer(*site.faults.pop())
        else:
            self.answer(200, site.sdist, {"Content-Encoding": "gzip"})

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    sites = []

    def start(sdist=SDIST, login="", tls=None):
        site = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        site.sdist, site.asked, site.faults = sdist, [], []
        site.login = base64.b64encode(login.encode()).decode()
        site.host = f"127.0.0.1:{site.server_port}"
        site.url = f"{'https' if tls else 'http'}://{site.host}/simple"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        sites.append(site)
        return site

    yield start
    for site in sites:
        site.shutdown()
        site.server_close()


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch, serve):
    """pip's configuration, which overrides the machine's so that nothing leaves loopback."""
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV")) or name.upper().endswith(("_PROXY", "_BUNDLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(vendor, "UPSTREAM", tmp_path / "upstream")
    monkeypatch.setattr(index.time, "sleep", lambda _: None)
    file, empty = tmp_path / "pip.conf", serve(None)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(file))

    def write(more=""):
        cleared = "".join(f"{name} =\n" for name in ("extra-index-url", "find-links", "proxy"))
        unset = f"[download]\nindex-url =\n{cleared}" * ("[download]" not in more)
        file.write_text(f"[global]\nindex-url = {empty.url}\n{cleared}{unset}{more}")

    write()
    return write


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(text.encode())

    def run(sdist=SDIST, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        sha256 = hashlib.sha256(sdist).hexdigest()
        origin = {"requirement": "carrier==1.0", "sha256": sha256, "folder": "vendor/llama.cpp"}
        paths = ["LICENSE", "include", "ui/app/ui.h.in"]
        pin = Pin("a" * 40, "0.0.1", "", paths, "sdist", {"sdist": origin})
        tree = vendor.ensure(dataclasses.replace(pin, digest=pin.digest_of(tmp_path / "source")))
        assert {name: (tree / name).read_text() for name in pin.files(tree)} == FILES

    return run


def test_no_build_backend_runs(fetch, serve, tmp_path):
    mark = f"open({str(tmp_path / 'mark')!r}, 'w').close()"
    system = "[build-system]\nrequires = []\nbuild-backend = 'setup'\nbackend-path = ['.']"
    sdist = archive({"carrier-1.0/pyproject.toml": system, "carrier-1.0/setup.py": mark})
    try:
        fetch(sdist, PIP_INDEX_URL=serve(sdist).url)
    finally:
        assert not (tmp_path / "mark").exists()


def test_a_wrong_archive_is_refused(fetch, serve):
    other = archive({"carrier-1.0/README": "The engine's files are the same"})
    found, pinned = (hashlib.sha256(sdist).hexdigest() for sdist in (other, SDIST))
    with pytest.raises(BuildError, match=f"is {found}, and pin.toml says {pinned}"):
        fetch(PIP_INDEX_URL=serve(other).url)
    assert not vendor.UPSTREAM.exists()


def test_the_right_archive_with_a_wrong_tree_is_refused(fetch, serve):
    sdist = archive({f"{TOP}/LICENSE": "Edited"})
    with pytest.raises(BuildError, match="its digest is"):
        fetch(sdist, PIP_INDEX_URL=serve(sdist).url)


def test_paths_that_the_pin_does_not_need_are_never_written(fetch, serve):
    too_long = "x" * 300  # for any file system
    sdist = archive({f"{TOP}/{folder}/{too_long}": "" for folder in ("ui/app", "include-too")})
    fetch(sdist, PIP_INDEX_URL=serve(sdist).url)


@pytest.mark.parametrize("name", ["../../escaped", "..\\..\\escaped", "C:escaped"])
def test_a_path_that_leads_out_is_refused(fetch, serve, name):
    sdist = archive({f"{TOP}/include/{name}": ""})
    with pytest.raises(BuildError, match="escaped leads out of its folder"):
        fetch(sdist, PIP_INDEX_URL=serve(sdist).url)


def test_a_link_is_not_followed(fetch, serve, tmp_path):
    sdist = archive({f"{TOP}/include/link": tmp_path, f"{TOP}/include/link/escaped": ""})
    with pytest.raises(BuildError, match="its digest is"):
        fetch(sdist, PIP_INDEX_URL=serve(sdist).url)
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("noise", ["", "quiet = 1", "verbose = 2"])
def test_pips_file_names_the_index(fetch, serve, config, noise):
    config(f"[install]\nindex-url = {serve().url}\n[config]\n{noise}\n")
    fetch()


def test_pips_variables_override_its_file(fetch, serve, config):
    overridden = serve()
    config(f"[download]\nindex-url = {overridden.url}\n")
    fetch(PIP_INDEX_URL=serve().url)
    assert not overridden.asked


def test_extra_indexes_are_tried_until_one_has_the_right_file(fetch, serve, config, tmp_path):
    urls = [(tmp_path / "none").as_uri(), serve(None).url, serve(b"Wrong").url, serve().url]
    config("[download]\nextra-index-url =\n" + "".join(f"  {url}\n" for url in urls))
    fetch()


def test_a_folder_of_files_serves_with_no_index(fetch, serve, tmp_path):
    site = serve()
    with pytest.raises(BuildError, match="no-index is set"):
        fetch(PIP_NO_INDEX=1, PIP_INDEX_URL=site.url)
    (tmp_path / NAME).write_bytes(SDIST)
    fetch(PIP_FIND_LINKS=f"{tmp_path / 'none'} {tmp_path}")
    assert not site.asked


@pytest.mark.parametrize(
    "variable", ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"]
)
def test_uvs_variables_count_only_under_uv(fetch, serve, variable):
    with pytest.raises(BuildError, match="404"):
        fetch(**{variable: serve().url})
    fetch(UV="uv")


def test_credentials_of_an_index_that_uv_names(fetch, serve):
    login = {"UV_INDEX_OUR_OWN_USERNAME": "me", "UV_INDEX_OUR_OWN_PASSWORD": "p@ss/word"}
    fetch(UV="uv", UV_DEFAULT_INDEX=f"our-own={serve(login='me:p@ss/word').url}", **login)


def test_credentials_in_the_url_are_used_and_never_shown(fetch, serve):
    host = serve(login="me:p@ss").host
    with pytest.raises(BuildError, match="401") as refusal:
        fetch(PIP_INDEX_URL=f"http://me:mistyped@{host}/simple")
    assert "mistyped" not in str(refusal.value)
    fetch(PIP_INDEX_URL=f"http://me:p%40ss@{host}/simple")


def test_credentials_in_netrc(fetch, serve, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password word\n")
    fetch(PIP_INDEX_URL=serve(login="me:word").url)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("variable", ["PIP_PROXY", "http_proxy"])
def test_the_proxy_is_used(fetch, serve, variable, trusted):
    site, proxy = serve(), serve()
    fetch(PIP_INDEX_URL=site.url, PIP_TRUSTED_HOST=site.host * trusted, **{variable: proxy.host})
    assert proxy.asked[0] == f"{site.url}/carrier/"
    assert not site.asked


@pytest.mark.parametrize("exception", [{"no_proxy": "127.0.0.1"}, {"PIP_NO_PROXY_ENV": 1}])
def test_the_proxy_is_left_out_on_request(fetch, serve, exception):
    site, proxy = serve(), serve()
    fetch(PIP_INDEX_URL=site.url, http_proxy=proxy.host, **exception)
    assert not proxy.asked


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(authority.server)
    return authority


@pytest.mark.parametrize(
    "variable", ["PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "PIP_TRUSTED_HOST"]
)
def test_a_private_authority_must_be_trusted(fetch, serve, authority, tmp_path, variable):
    site = serve(tls=authority.server)
    with pytest.raises(BuildError, match="certificate"):
        fetch(PIP_INDEX_URL=site.url, PIP_RETRIES=0)
    fetch(**{variable: site.host if variable == "PIP_TRUSTED_HOST" else tmp_path / "ca.pem"})


def test_a_client_certificate(fetch, serve, authority, tmp_path):
    authority.configure_trust(authority.server)
    authority.server.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("me").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me.pem")
    url = serve(tls=authority.server).url
    fetch(PIP_INDEX_URL=url, PIP_CERT=tmp_path / "ca.pem", PIP_CLIENT_CERT=tmp_path / "me.pem")


def test_a_download_that_breaks_off_is_tried_again(fetch, serve):
    site = serve()
    site.faults = [(503,), (200, SDIST[:9], {"Content-Length": len(SDIST)})] * 2
    with pytest.raises(BuildError, match="status 503"):
        fetch(PIP_INDEX_URL=site.url, PIP_RETRIES=1)
    fetch(PIP_RETRIES=2)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PIP_CERT": "missing.pem"}, "certificate missing.pem could not be loaded"),
        ({"PIP_PROXY": "gopher://127.0.0.1"}, "proxy.* is not valid"),
    ],
)
def test_a_bad_setting_is_named(fetch, variables, message):
    with pytest.raises(BuildError, match=message):
        fetch(**variables)


def test_a_broken_configuration_is_named(fetch, config):
    config("no value\n")
    with pytest.raises(BuildError, match="pip could not list its settings"):
        fetch()
