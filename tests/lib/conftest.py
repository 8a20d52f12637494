"""Fixtures for the library's tests: clients to steer, and a volume for each path."""

import os
import select
import subprocess

import pytest
from ssd.ssd import make_ssd  # noqa: F401
from volume import BUILD


class Client:
    """A running tests/lib/client. Calling it sends a line, and gives the answer's words."""

    def __init__(self, *files, wrapper=(), **env):
        self.process = subprocess.Popen(
            [*wrapper, BUILD / "tests/lib/client", *files],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {name: str(value) for name, value in env.items()},
        )
        self.path, _, self.reason = self.process.stdout.readline().strip().partition(" ")

    def send(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def receive(self):
        self.line = self.process.stdout.readline()
        assert self.line, f"the client ended with {self.process.wait()}"
        return [int(word) if word.lstrip("-").isdigit() else word for word in self.line.split()]

    def answers_within(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def __call__(self, *words):
        self.send(*words)
        return self.receive()

    def exit(self):
        """It leaves its file, its buffers and any view as they are."""
        self.process.stdin.close()
        assert self.process.wait(60) == 0

    def kill(self):
        self.process.kill()
        self.process.communicate() if not self.process.stdin.closed else self.process.wait()


@pytest.fixture
def start(make_ssd, make_volume):  # noqa: F811
    """Starts a Client, which is gone before any volume is unmounted."""
    clients = []

    def make(*args, **kwargs):
        clients.append(Client(*args, **kwargs))
        return clients[-1]

    yield make
    for client in clients:
        client.kill()


@pytest.fixture(params=["proxy", "relay", "direct"])
def path(request, monkeypatch):
    monkeypatch.setenv("GPUNVME_PATH", request.param)
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")
    return request.param


@pytest.fixture
def mounted(path, make_ssd, make_volume):  # noqa: F811
    """A volume on which `path` is to be had. `.image` is its medium."""
    ssd = None if path == "proxy" else make_ssd()
    volume = make_volume(devices=ssd and [ssd.address]).format(size=None if ssd else "256M")
    volume.ssd = ssd
    volume.image = ssd.image if ssd else volume.members[0]
    return volume.mount()
