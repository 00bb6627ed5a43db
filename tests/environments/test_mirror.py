"""A private index on loopback, under a name that only its proxy knows, with its own certificate."""

import hashlib
import io
import os
import select
import socket
import ssl
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness.support import run
from uv import find_uv_bin

from crosstrain.data.sources.downloads import download
from crosstrain.environments import virtual
from crosstrain.environments.mirror import uv_settings
from crosstrain.environments.virtual import Environment, announce
from crosstrain.errors import CrosstrainError

HOST = "mirror.invalid"


def wheel_of(tag):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as wheel:
        wheel.writestr("private.py", "")
        wheel.writestr(
            "private-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: private\nVersion: 1\n"
        )
        wheel.writestr(
            "private-1.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
        )
        wheel.writestr("private-1.dist-info/RECORD", "")
    return content.getvalue()


@contextmanager
def serving(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_address
        server.shutdown()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Yields pip's settings for it, and a function that publishes a wheel and locks it."""
    key, certificate, wheels = tmp_path / "key.pem", tmp_path / "certificate.pem", {}
    own = ["-addext", f"subjectAltName=DNS:{HOST}", "-addext", "basicConstraints=CA:FALSE"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={HOST}"]
    run([*make, *own, "-keyout", key, "-out", certificate], cwd=tmp_path)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)

    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            links = "".join(f'<a href="/{name}">{name}</a>' for name in wheels)
            body = wheels.get(self.path[1:], links.encode())
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            if self.path != f"{HOST}:443":
                return self.send_error(403)
            with socket.create_connection(index) as far:
                self.send_response(200)
                self.end_headers()
                other = {far: self.connection, self.connection: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)
            return None

    def publish(tag="py3-none-any"):
        wheels[f"private-1-{tag}.whl"] = content = wheel_of(tag)
        (tmp_path / "private.txt").write_text(
            f"private==1 --hash=sha256:{hashlib.sha256(content).hexdigest()}\n"
        )
        return Environment("private", tmp_path / "private.txt")

    for name in os.environ:
        if name.upper().startswith(("PIP_", "UV_", "SSL_")) or name.upper().endswith(
            ("_PROXY", "_CA_BUNDLE")
        ):
            monkeypatch.delenv(name)
    for name in ("CROSSTRAIN_CACHE", "UV_CACHE_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    # As a bundled lock, to which nothing is added.
    for module in ("virtual", "requirements"):
        monkeypatch.setattr(
            f"crosstrain.environments.{module}.lock_file", lambda name: tmp_path / f"{name}.txt"
        )
    with serving(Index, tls) as index, serving(Proxy) as (_, port):
        yield (
            {
                "index-url": f"https://{HOST}/simple",
                "cert": certificate,
                "proxy": f"http://127.0.0.1:{port}",
            },
            publish,
        )


def configure(folder, settings):
    (file := folder / "XDG_CONFIG_HOME/pip/pip.conf").parent.mkdir(parents=True, exist_ok=True)
    file.write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))


@pytest.mark.parametrize("place", ["pip.conf", "variables"])
def test_an_environment_is_built_with_pips_mirror_proxy_and_certificate(
    mirror, tmp_path, monkeypatch, place
):
    settings, publish = mirror
    if place == "pip.conf":
        configure(tmp_path, settings)
    for key, value in settings.items() if place == "variables" else ():
        monkeypatch.setenv(f"PIP_{key.upper().replace('-', '_')}", str(value))
    (environment := publish()).build()
    subprocess.run([environment.python, "-I", "-c", "import private"], check=True)


def test_a_mirror_whose_certificate_is_not_given_is_not_trusted(mirror, tmp_path, monkeypatch):
    settings, publish = mirror
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    configure(tmp_path, {key: settings[key] for key in ("index-url", "proxy")})
    with pytest.raises(CrosstrainError, match="certificate"):
        publish().build()


@pytest.mark.parametrize(("name", "table"), [("pyproject.toml", "[tool.uv]\n"), ("uv.toml", "")])
def test_uv_reads_the_users_own_settings_and_not_those_round_the_working_directory(
    mirror, tmp_path, monkeypatch, name, table
):
    settings, publish = mirror
    configure(tmp_path, {key: settings[key] for key in ("cert", "proxy")})
    (own := tmp_path / "XDG_CONFIG_HOME/uv/uv.toml").parent.mkdir()
    own.write_text(f'index-url = "{settings["index-url"]}"\n')
    # The cache is inside this project too.
    (tmp_path / name).write_text(f'{table}required-version = "==0.1"\n')
    (tmp_path / "study").mkdir()
    monkeypatch.chdir(tmp_path / "study")
    (environment := publish()).build()
    subprocess.run([environment.python, "-I", "-c", "import private"], check=True)


def test_uvs_own_settings_win(mirror, tmp_path, monkeypatch):
    configure(tmp_path, mirror[0])
    monkeypatch.setenv("UV_INDEX_URL", "https://other.invalid")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    assert uv_settings().keys() == {"SSL_CERT_FILE", "HTTP_PROXY"}


def test_a_dataset_comes_through_the_proxy_and_its_size_is_said(
    mirror, tmp_path, monkeypatch, capsys
):
    settings, publish = mirror
    digest = publish().lock.read_text().split(":")[1].strip()
    monkeypatch.setenv("HTTPS_PROXY", settings["proxy"])
    monkeypatch.setenv("SSL_CERT_FILE", str(settings["cert"]))
    download(f"https://{HOST}/private-1-py3-none-any.whl", digest, tmp_path / "part")
    assert "about 1 MB, into a cache with" in capsys.readouterr().out


def test_a_lock_with_no_wheel_for_this_python_gets_another(mirror, tmp_path):
    settings, publish = mirror
    configure(tmp_path, settings)
    others = [each for each in virtual.SPARE_PYTHONS if is_another_python(each)]
    if not others:
        pytest.skip("needs a second version of Python")
    (environment := publish(f"cp{others[0].replace('.', '')}-none-any")).build()
    assert run([environment.python, "-V"], cwd=tmp_path).stdout.startswith(f"Python {others[0]}.")


def is_another_python(version):
    found = subprocess.run([find_uv_bin(), "python", "find", version], capture_output=True)
    return not found.returncode and not sys.version.startswith(version)


def test_nothing_is_downloaded_into_a_cache_that_lacks_the_room(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "cache"))
    wanted = [Environment.bundled(name) for name in ("tensorflow", "paddle")]
    announce(wanted)
    assert "Installing tensorflow and paddle, once: about 2.5 GB" in capsys.readouterr().err
    monkeypatch.setitem(virtual.INSTALLED_MB, "paddle", 10**12)
    for attempt in (lambda: announce(wanted), wanted[1].build):
        with pytest.raises(CrosstrainError, match="set CROSSTRAIN_CACHE to a folder on another"):
            attempt()
    assert not wanted[1].folder.exists()
