"""Give uv the mirror, the proxy and the certificate that the user has set up for pip.

It imports nothing of crosstrain, since scripts/setup runs uv through it before that is installed.
"""

import configparser
import os
import sys
from pathlib import Path

# Each of pip's settings, and the variables that uv reads for it. Any that is set wins.
_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "trusted-host": ("UV_INSECURE_HOST",),
}
_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY")
NO_PROJECT = ("--project", os.sep)
"""Keeps uv from any pyproject.toml or uv.toml round the working directory.

--no-config would also drop the user's and the system's uv.toml, which may name a mirror.
"""


def uv_settings() -> dict[str, str]:
    """Return the variables to add to this process's own."""
    pip, found = _pip_settings(), {}
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE"):
        pip.setdefault("cert", bundle)
    for setting, names in _VARIABLES.items():
        if (value := pip.get(setting)) and not any(map(os.environ.get, names)):
            found[names[0]] = " ".join(value.split()) if setting == "trusted-host" else value
    for name in _PROXIES:
        if pip.get("proxy") and not (os.environ.get(name) or os.environ.get(name.lower())):
            found[name] = pip["proxy"] if "://" in pip["proxy"] else f"http://{pip['proxy']}"
    return found


def _pip_settings() -> dict[str, str]:
    files = configparser.RawConfigParser(strict=False)
    files.read(_pip_files())
    sections = (files[name].items() for name in ("global", "install") if name in files)
    written = [pair for section in sections for pair in section]
    written += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in written}


def _pip_files() -> list[Path]:
    """List the configuration files as pip does, with the one that wins last."""
    if (named := os.environ.get("PIP_CONFIG_FILE", "")) == os.devnull:
        return []
    shared = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folders = [*(Path(each, "pip") for each in shared), Path("/etc"), Path.home() / ".pip"]
    folders += [own / "pip", Path.home() / "Library/Application Support/pip", Path(sys.prefix)]
    return [*(folder / "pip.conf" for folder in folders), Path(named)]


if __name__ == "__main__":
    os.execve(sys.argv[1], sys.argv[1:], os.environ | uv_settings())
