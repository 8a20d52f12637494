"""A volume and its peers, each on an image that has been written whole, and none discarding."""

import os
import shutil
import subprocess
from pathlib import Path

from harness import drop_from_cache, write_image
from volume import Volume, mount_entry, run, wait_until

SBIN_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def tool(name: str) -> str:
    return shutil.which(name, path=SBIN_PATH) or name


class Mount:
    """As a context manager it is formatted and mounted, and leaves nothing behind."""

    name: str

    def __init__(self, folder: Path, size_bytes: int) -> None:
        self.folder = folder.resolve() / self.name
        self.image = self.folder / "image"
        self.path = self.folder / "mnt"
        self.size_bytes = size_bytes

    @staticmethod
    def lacks() -> str | None:
        """Why it cannot be had here."""
        return None

    def format(self) -> None:
        """Makes ext4, with no work left for the background, and no holes punched in the image."""
        self.path.mkdir()
        options = "nodiscard,lazy_itable_init=0,lazy_journal_init=0,root_owner"
        env = {**os.environ, "UNIX_IO_NOZEROOUT": "1"}
        run(tool("mkfs.ext4"), "-q", "-F", "-b", 4096, "-E", options, self.image, env=env)

    def mount(self) -> None:
        raise NotImplementedError

    def unmount(self) -> None:
        raise NotImplementedError

    def remount(self) -> None:
        """Empties every cache."""
        self.unmount()
        drop_from_cache(self.image)
        self.mount()

    def __enter__(self) -> "Mount":
        self.folder.mkdir()
        write_image(self.image, self.size_bytes)
        self.format()
        drop_from_cache(self.image)
        self.mount()
        return self

    def __exit__(self, *exception: object) -> None:
        if mount_entry(self.path):
            self.unmount()
        shutil.rmtree(self.folder)


class Gpunvme(Mount):
    name = "gpunvme"

    def format(self) -> None:
        self.volume = Volume(self.folder, devices=[self.image]).format("-f", "-K", size=None)

    def mount(self) -> None:
        self.volume.mount("nodiscard")

    def unmount(self) -> None:
        self.volume.unmount()


class Ext4(Mount):
    name = "ext4"

    @staticmethod
    def lacks() -> str | None:
        usable = os.geteuid() == 0 and os.access("/dev/loop-control", os.W_OK)
        return None if usable else "ext4 on a loop device needs root"

    def mount(self) -> None:
        losetup = tool("losetup")
        device = run(losetup, "--find", "--show", "--direct-io=on", self.image).stdout.strip()
        try:
            direct = run(losetup, "--noheadings", "--output", "DIO", device).stdout.strip()
            assert direct == "1", f"{device} does not use direct I/O"
            run("mount", "-t", "ext4", "-o", "nodiscard", device, self.path)
        finally:
            run(losetup, "--detach", device)  # while it is mounted, that waits for the unmount

    def unmount(self) -> None:
        run("umount", self.path)


class Fuse2fs(Mount):
    name = "fuse2fs"

    @staticmethod
    def lacks() -> str | None:
        return None if shutil.which(tool("fuse2fs")) else "fuse2fs is not installed"

    def mount(self) -> None:
        command = [tool("fuse2fs"), self.image, self.path, "-f"]
        self.daemon = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(lambda: mount_entry(self.path) or self.daemon.poll() is not None, "it mounts")
        assert self.daemon.returncode is None, "fuse2fs could not mount"
        os.statvfs(self.path)

    def unmount(self) -> None:
        run("fusermount3", "-u", self.path)
        self.daemon.wait(60)
