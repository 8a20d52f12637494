import os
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
