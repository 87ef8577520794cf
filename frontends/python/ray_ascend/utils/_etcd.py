"""A single etcd, for trying the store's etcd mode."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

from ..errors import SetupError

_START_TIMEOUT = 20


def start_etcd(
    host: str = "127.0.0.1",
    client_port: int | None = None,
    peer_port: int | None = None,
    max_retries: int = 3,
) -> tuple[str, "subprocess.Popen[bytes]", str]:
    """Gives its `host:port`, its process and its folder. The caller ends and removes those.

    A port that is not given is a free one.
    """
    if shutil.which("etcd") is None:
        raise SetupError("etcd is not on PATH. Install it, as with `apt-get install etcd-server`")
    log = ""
    for _ in range(max(max_retries, 1)):
        free = _free_ports(host)
        client, peer = f"{host}:{client_port or free[0]}", f"{host}:{peer_port or free[1]}"
        folder, name = tempfile.mkdtemp(prefix="etcd-data-"), uuid.uuid4().hex
        with contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            process = _spawn(name, folder, client, peer)
            undo.callback(process.wait)
            undo.callback(process.kill)
            give_up = time.monotonic() + _START_TIMEOUT
            while process.poll() is None and time.monotonic() < give_up:
                if _is_served_by(client, name):
                    undo.pop_all()
                    return client, process, folder
                time.sleep(0.05)
            log = Path(folder, "etcd.log").read_text(errors="replace")[-600:]
    raise SetupError(f"etcd did not start on {host}. Check the address and the ports:\n{log}")


def _free_ports(host: str) -> tuple[int, int]:
    try:
        with socket.create_server((host, 0)) as first, socket.create_server((host, 0)) as second:
            return first.getsockname()[1], second.getsockname()[1]
    except OSError as error:
        raise SetupError(
            f"cannot listen on {host}: {error}. Give an address of this host"
        ) from None


def _spawn(name: str, folder: str, client: str, peer: str) -> "subprocess.Popen[bytes]":
    flags = {
        "name": name,
        "data-dir": folder,
        "listen-client-urls": f"http://{client}",
        "advertise-client-urls": f"http://{client}",
        "listen-peer-urls": f"http://{peer}",
        "initial-advertise-peer-urls": f"http://{peer}",
        "initial-cluster": f"{name}=http://{peer}",
    }
    # A pipe that nobody reads would block etcd once it is full.
    with Path(folder, "etcd.log").open("wb") as log:
        command = ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _is_served_by(address: str, name: str) -> bool:
    """Another etcd may have the port, and must not be taken for ours."""
    try:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=1)) as connection:
            connection.request("POST", "/v3/cluster/member/list", "{}")
            members = json.load(connection.getresponse())["members"]
        # A member lists its addresses for clients once it serves them.
        return any(one.get("name") == name and one.get("clientURLs") for one in members)
    except (OSError, ValueError, KeyError, http.client.HTTPException):
        return False
