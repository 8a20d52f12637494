"""How the library reaches the daemon: from containers, across versions, and with what trust."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import socket
import struct
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
from probes import BLOCK, GPUNVME, WRITING, crc32c, holds_nothing, store
from ssd.ssd import CLIENTS
from volume import BUILD, ENCRYPTED, KEY, run, threads_named, wait_until

SIZE = 3 * BLOCK
ATTACH_IOCTL, CONNECT_IOCTL = 0x805047B7, 0xC45847B6
PR_CAPBSET_DROP, CAP_SYS_PTRACE = 24, 19
PRELOAD = {"LD_PRELOAD": BUILD / "tests/lib/preload/attach.so"}

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
NO_SYS_ADMIN = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
OWN_NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
OWN_USERS = ["unshare", "--user", "--map-root-user"]
CONTAINERS = {
    "root": OWN_NAMESPACES,
    "rootless": AS_NOBODY + OWN_USERS + OWN_NAMESPACES,
    "rootless on the host's network": AS_NOBODY + OWN_USERS + ["--mount"],
}


@pytest.fixture
def contained(scratch, needs_root):
    """Makes a Client's wrapper, under which the volume's `folder` is scratch/data and the rest of
    the volume is hidden. It runs a copy of the client, which any user can reach."""
    for file in (BUILD / "tests/lib/client", *BUILD.glob("lib/*.so.*"), *BUILD.glob("simt/*.so*")):
        shutil.copy(file, scratch)
    (scratch / "data").mkdir()
    script = (
        'mount --bind "$1/folder" "$0/data" && mount -t tmpfs none "$1" && '
        'LD_LIBRARY_PATH="$0" exec "$0/client" "$3"'
    )
    return lambda command, volume: [*command, "sh", "-c", script, scratch, volume.path]


def share_file(volume):
    (volume / "folder").mkdir(mode=0o755)
    data = store(volume / "folder/file", SIZE)
    (volume / "folder/file").chmod(0o666)
    return data


def without_ptrace():
    signal.alarm(100)
    assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0) == 0


def assert_keeps_promises(client, file, data):
    assert client("view")[0] == 0
    with open(file, "r+b") as other:
        other.write(bytes(SIZE))
    assert client("kernel", 0, SIZE) == [0, crc32c(data)]
    assert client("put") == [0] and client("writable", 0, SIZE)[0] == 0
    assert client("store", 0, SIZE) == [SIZE] and file.read_bytes() == bytes(SIZE)
    assert client("put") == [0] and file.read_bytes() == b"W" * SIZE


def assert_makes_no_promise(client, data, *words):
    assert client.path == "local" and all(word in client.reason for word in words)
    for request in ["view"], ["writable", 0, SIZE], ["stream_write", 0, SIZE]:
        assert client(*request)[0] == -errno.ENOTCONN
        assert all(word in client.line for word in (*words, "GPUNVME_PATH=local"))
    assert client("read", 1, SIZE) == [SIZE - 1, crc32c(data[1:])]
    assert client("stream", 0, SIZE) == [SIZE, crc32c(data)]
    assert client("write", 0, SIZE) == [SIZE]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_with_only_a_folder_gets_proxy(kind, contained, make_volume, scratch, start):
    volume = make_volume().format().mount("allow_other")
    data = share_file(volume)
    client = start(scratch / "data/file", wrapper=contained(CONTAINERS[kind], volume), **WRITING)
    assert client.path == "proxy"
    assert_keeps_promises(client, volume / "folder/file", data)
    assert client("view")[0] == 0
    client.exit()
    wait_until(lambda: holds_nothing(volume / "folder/file"), "the daemon holds nothing")


def test_a_container_sees_its_daemon_die(contained, make_volume, scratch, start):
    volume = make_volume().format().mount()
    share_file(volume)
    client = start(scratch / "data/file", wrapper=contained(OWN_NAMESPACES, volume))
    assert client("view")[:2] == [0, "proxy"]
    volume.kill()
    assert client("view")[0] == -errno.ENOTCONN


@pytest.mark.parametrize("kind", ["root", "rootless"])
def test_a_daemon_that_may_not_trace_serves_a_container_and_leaves_nothing(
    kind, contained, make_volume, scratch, start
):
    volume = make_volume().format().mount("allow_other", preexec_fn=without_ptrace)
    data = share_file(volume)
    client = start(scratch / "data/file", wrapper=contained(CONTAINERS[kind], volume), **WRITING)
    assert client.path == "proxy"
    assert_keeps_promises(client, volume / "folder/file", data)
    assert os.listdir(volume.path) == ["folder"] and os.listdir(volume / "folder") == ["file"]
    client.exit()
    volume.unmount()


@pytest.fixture
def behind_door(make_volume, needs_root):
    """A volume, and a way to start clients that reach it only through a door."""
    volume, clients = make_volume().format().mount(preexec_fn=without_ptrace), []
    share_file(volume)

    def launch(**env):
        command = "unshare", "--net", BUILD / "tests/lib/client", volume / "folder/file"
        env = os.environ | {name: str(value) for name, value in env.items()}
        clients.append(Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=env))
        return clients[-1]

    yield volume, launch
    for client in clients:
        client.kill()
        client.communicate()


def has_door(volume):
    return bool(threads_named(volume.pid, "gpunvme-door"))


def test_many_containers_come_through_doors_at_once(behind_door):
    volume, launch = behind_door
    with open(volume / "folder/file", "rb") as file:
        for _ in range(300):  # these stand for clients that have yet to come through
            call = bytearray(struct.pack("QiI", 0, 0, 1).ljust(CONNECT_IOCTL >> 16 & 0x3FFF, b"\0"))
            fcntl.ioctl(file, CONNECT_IOCTL, call)
            assert b".gpunvme-" in call
    clients = [launch() for _ in range(16)]
    assert {client.stdout.readline().split()[0] for client in clients} == {"proxy"}
    wait_until(lambda: not has_door(volume), "the unused doors have gone")


def test_a_client_that_is_killed_at_its_door_does_not_keep_the_mount_busy(behind_door):
    volume, launch = behind_door
    assert launch(**PRELOAD, GNV_TEST_DOOR_SIGNAL=int(signal.SIGKILL)).wait() == -signal.SIGKILL
    wait_until(lambda: not has_door(volume), "the door has gone", 3)  # it would time out in 5 s
    volume.unmount()


@pytest.mark.parametrize("daemon_dies", [False, True])
def test_a_client_that_is_stopped_until_its_door_has_gone_asks_again(behind_door, daemon_dies):
    volume, launch = behind_door
    client = launch(**PRELOAD, GNV_TEST_DOOR_SIGNAL=int(signal.SIGSTOP))
    os.waitid(os.P_PID, client.pid, os.WSTOPPED)
    assert has_door(volume)
    if daemon_dies:
        volume.kill()
    else:
        wait_until(lambda: not has_door(volume), "the door has gone")
    client.send_signal(signal.SIGCONT)
    assert client.stdout.readline().startswith("proxy") != daemon_dies


def test_reads_by_name_in_a_containers_top_folder_get_a_door(behind_door, scratch):
    volume, _ = behind_door
    (scratch / "data").mkdir()
    script = """if True:
        import ctypes, os, sys
        name = ctypes.create_string_buffer(b"file")
        objects = (ctypes.c_size_t * 5)(ctypes.addressof(name))
        folder = os.open(sys.argv[2], os.O_RDONLY)
        ctypes.CDLL(sys.argv[1]).gnv_read_files(folder, objects, ctypes.c_size_t(1), 0)
    """
    bind = f'mount --bind {volume.path}/folder {scratch}/data && exec "$@"'
    apart = "unshare", "--net", "--mount", "sh", "-c", bind, "sh"
    command = sys.executable, "-c", script, BUILD / "lib/libgpunvme.so", scratch / "data"
    env = os.environ | PRELOAD | {"GNV_TEST_DOOR_SIGNAL": str(int(signal.SIGKILL))}
    assert run(*apart, *command, env=env, check=False).returncode == -signal.SIGKILL
    wait_until(lambda: not has_door(volume), "the door has gone")


ODD_PROCESSES = {
    "whose main thread has ended": """
        threading.Thread(target=report_when_alone).start()
        ctypes.CDLL(None).pthread_exit(None)
    """,
    "that has called setfsuid": """
        ctypes.CDLL(None).setfsuid(65534)
        report()
    """,
}


@pytest.mark.parametrize("ending", ODD_PROCESSES.values(), ids=ODD_PROCESSES)
def test_proxy_is_had_in_another_network_by_a_process(ending, make_volume, needs_root):
    volume = make_volume().format().mount("allow_other")
    share_file(volume)
    script = """if True:
        import ctypes, os, sys, threading, time
        lib, file = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
        lib.gnv_path_name.restype = ctypes.c_char_p
        def report():
            lib.gnv_open(os.fsencode(sys.argv[2]), os.O_RDONLY, 0, ctypes.byref(file))
            os.write(1, lib.gnv_path_name(file))
            os._exit(0)
        def report_when_alone():
            while ") Z " not in open("/proc/self/stat").read():
                time.sleep(0.01)
            report()
    """
    command = "-c", script + ending, BUILD / "lib/libgpunvme.so", volume / "folder/file"
    assert run("unshare", "--net", sys.executable, *command).stdout == "proxy"


def test_a_daemon_that_is_out_of_reach_in_every_way_says_why(make_volume, start, needs_root):
    volume = make_volume().format().mount(preexec_fn=without_ptrace)
    file = volume / "file"
    data = store(file, SIZE)
    assert_keeps_promises(start(file, **WRITING), file, data)
    data = store(file, SIZE)
    (alone := volume.path.parent / "alone").touch()
    script = f'mount --bind {file} {alone} && exec "$@"'
    apart = ["unshare", "--net", "--mount", "sh", "-c", script, "sh"]
    asked = start(alone, wrapper=apart, GPUNVME_PATH="local", **WRITING)
    assert asked("view")[:2] == [0, "local"] and asked("kernel", 0, SIZE) == [0, crc32c(data)]
    client = start(alone, wrapper=apart, **WRITING)
    assert_makes_no_promise(client, data, "CAP_SYS_PTRACE", "network namespace", "file's folder")
    assert asked("stream_write", 0, SIZE) == [SIZE]


@pytest.mark.parametrize(
    "env, words",
    [
        ({"GNV_TEST_ATTACH_VERSION": 0}, ["speaks protocol 1 ", "; remount", "umount it first"]),
        ({"GNV_TEST_ATTACH_VERSION": 999}, ["speaks protocol 999 ", "upgrade", "remount"]),
        ({"GNV_TEST_ATTACH_ERRNO": errno.EPERM}, ["ioctl"]),
        ({"GNV_TEST_ATTACH_ERRNO": errno.EMFILE}, ["cannot reach", "Too many open files"]),
        ({"GNV_TEST_ATTACH_ERRNO": errno.ENOMEM}, ["cannot reach", "memory"]),
        ({"GNV_TEST_ATTACH_ERRNO": errno.ENOTCONN}, ["daemon has gone"]),
    ],
)
def test_a_daemon_of_another_version_or_behind_a_sandbox_gives_no_view(env, words, volume, start):
    data = store(volume / "file", SIZE)
    assert_makes_no_promise(start(volume / "file", **PRELOAD, **WRITING, **env), data, *words)


def test_stat_and_top_tell_another_version_from_another_file_system(volume):
    store(volume / "file", 1)
    env = os.environ | PRELOAD | {"GNV_TEST_ATTACH_VERSION": "0"}
    for command in ["stat"], ["top", "--count=1"]:
        result = run(GPUNVME, *command, volume.path, env=env, check=False)
        assert result.returncode == 1 and "of another version; unmount" in result.stderr
    assert "speaks protocol 1 " in run(GPUNVME, "stat", volume / "file", env=env).stdout


def test_another_fuse_file_system_has_views(volume, start):
    store(volume / "file", SIZE)
    client = start(volume / "file", **PRELOAD, GNV_TEST_ATTACH_ERRNO=errno.ENOSYS)
    assert "not on a gpunvme volume" in client.reason and client("view")[:2] == [0, "local"]


@contextlib.contextmanager
def greeting(file, version, length):
    """Says hello with nothing but the bytes that every version has, and protocol 1's token."""
    with open(file, "rb") as opened, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        magic, token, name, ours = struct.unpack(
            "8s16s48s4xI", fcntl.ioctl(opened, ATTACH_IOCTL, bytes(80))
        )
        assert magic == b"gpunvme1" and ours > 1
        sock.connect(b"\0" + name.rstrip(b"\0"))
        with contextlib.suppress(BrokenPipeError):
            sock.send(struct.pack("8xI4x16s", version, token).ljust(length, b"\0")[:length])
        yield sock, ours


@pytest.mark.parametrize("length", [12, 48, 5000])
def test_the_daemon_tells_its_version_to_a_hello_of_any_length(length, volume):
    store(volume / "file", 1)
    with greeting(volume / "file", 999, length) as (sock, version):
        reply = sock.recv(1 << 16)
        assert struct.unpack_from("iI", reply) == (-errno.EPROTONOSUPPORT, version)
        assert b"remount" in reply and sock.recv(1) == b""


def test_the_first_library_is_let_in_and_then_refused_so_that_it_cannot_fall_back(volume):
    store(volume / "file", 1)
    with greeting(volume / "file", 1, 48) as (sock, _):
        reply, fds, _, _ = socket.recv_fds(sock, 1 << 16, 4)
        assert len(reply) == 1312 and struct.unpack_from("i4xII", reply) == (0, 0, 1)
        assert len(fds) == 3 and os.fstat(fds[0]).st_size == 61341704
        for fd in fds:
            os.close(fd)
        for op in range(15):
            sock.send(struct.pack("I44x", op))
            reply = sock.recv(1 << 16)
            assert len(reply) == 1312 and struct.unpack_from("i", reply) == (
                -errno.EPROTONOSUPPORT,
            )
            assert reply[288:].startswith(b"the volume's daemon") and b"upgrade" in reply
    wait_until(lambda: holds_nothing(volume / "file"), "the daemon holds nothing")


def leave_descriptors(volume, nfree):
    """Lowers the daemon's limit until it can open just that many more."""
    taken = set(map(int, os.listdir(f"/proc/{volume.pid}/fd")))
    limit = [fd for fd in range(len(taken) + nfree + 1) if fd not in taken][nfree]
    set_limit(volume, limit)


def set_limit(volume, limit=None):
    _, most = resource.prlimit(volume.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(volume.pid, resource.RLIMIT_NOFILE, (limit or most, most))


@pytest.mark.parametrize("wrapper", [[], ["unshare", "--net"]], ids=["by name", "taken"])
def test_a_daemon_out_of_descriptors_says_so_at_every_step(wrapper, volume, start, needs_root):
    data = store(volume / "file", SIZE)
    outcomes = set()
    for nfree in range(12):
        leave_descriptors(volume, nfree)
        client = start(volume / "file", wrapper=wrapper)
        outcomes.add(client.path)
        if client.path == "local":
            assert "has run out of descriptors" in client.reason and "ulimit" in client.reason
        elif client("read", 0, SIZE) != [SIZE, crc32c(data)]:
            assert "has run out of descriptors" in client.line
        client.exit()
        set_limit(volume)
        wait_until(lambda: holds_nothing(volume / "file"), "the daemon holds nothing")
    assert outcomes == {"local", "proxy"}


def test_a_connection_outlasts_a_shortage_of_descriptors(volume, start):
    data = store(volume / "file", SIZE)
    client = start(volume / "file")
    leave_descriptors(volume, 0)
    assert client("read", 0, SIZE)[0] == -errno.EMFILE and "run out of descriptors" in client.line
    with greeting(volume / "file", 0, 12) as (sock, _):
        assert b"run out of descriptors" in sock.recv(1 << 16)
    set_limit(volume)
    assert client("read", 0, SIZE) == [SIZE, crc32c(data)]


def test_clients_leave_the_daemon_descriptors_to_commit_with(volume, start):
    (volume / "file").write_bytes(b"x")
    set_limit(volume, 128)
    while (client := start(volume / "file")).path == "proxy":
        assert client("read", 0, 1)[0] == 1
    assert "has run out of descriptors" in client.reason
    assert len(os.listdir(f"/proc/{volume.pid}/fd")) <= 128 - 16
    store(volume / "other", SIZE)


@pytest.fixture
def on_ssd(make_ssd, make_volume, monkeypatch):
    monkeypatch.setenv("GNV_SIMT_BAR", "memfd")

    def make(*options):
        ssd = make_ssd()
        volume = make_volume(devices=[ssd.address]).format(size=None)
        volume.mount("allow_other", *options).ssd = ssd
        return volume, share_file(volume)

    return make


ROOTS = {
    "with CAP_SYS_ADMIN": ([], True),
    "with CAP_SYS_ADMIN, in a container": (OWN_NAMESPACES, True),
    "without it": (NO_SYS_ADMIN, False),
    "without it, in a container": (OWN_NAMESPACES + NO_SYS_ADMIN, False),
    "with it only in its own user namespace": (OWN_USERS, False),
}


@pytest.mark.parametrize("wrapper, trusted", ROOTS.values(), ids=ROOTS)
def test_root_drives_the_ssd_and_scrubs_only_with_sys_admin(
    wrapper, trusted, on_ssd, start, needs_root
):
    volume, data = on_ssd()
    client = start(volume / "folder/file", wrapper=wrapper, **WRITING)
    assert client.path == ("direct" if trusted else "proxy")
    assert trusted or "CAP_SYS_ADMIN" in client.reason
    assert_keeps_promises(client, volume / "folder/file", data)
    assert (volume.ssd.client_reads > 0) == trusted
    client.exit()
    scrub = run(*wrapper, GPUNVME, "scrub", volume.path, check=False)
    assert scrub.returncode == (not trusted) and trusted != ("CAP_SYS_ADMIN" in scrub.stderr)


def test_direct_group_reaches_into_a_container(on_ssd, start, needs_root):
    volume, data = on_ssd("direct_group=4242")
    wrapper = [*OWN_NAMESPACES, *NO_SYS_ADMIN, "--groups=7,4242"]
    client = start(volume / "folder/file", wrapper=wrapper)
    assert client.path == "direct" and client("read", 0, SIZE) == [SIZE, crc32c(data)]
    # It can wait for the daemon's exit, though it cannot see the daemon.
    with open(f"/proc/{client.process.pid}/task/{client.process.pid}/children") as children:
        infos = Path(f"/proc/{int(children.read())}/fdinfo").iterdir()
    assert any(f"\nPid:\t{volume.pid}\n" in info.read_text() for info in infos)
    client.exit()


def test_nodirect_keeps_everyone_from_the_ssd(on_ssd, start):
    volume, data = on_ssd("nodirect", f"direct_group={os.getegid()}")
    client = start(volume / "folder/file")
    assert client.path == "proxy" and "nodirect" in client.reason
    assert client("read", 0, SIZE) == [SIZE, crc32c(data)] and volume.ssd.client_reads == 0


def test_a_view_that_steps_down_stops_short_of_local(on_ssd, start):
    volume, data = on_ssd()
    client = start(volume / "folder/file")
    assert client.path == "direct" and client("read", 0, SIZE, "device") == [SIZE, crc32c(data)]
    volume.ssd.faulty_queues, volume.ssd.misdirect_dma = CLIENTS, 1
    leave_descriptors(volume, 0)
    assert client("view")[0] == -errno.ENOTCONN and "run out of descriptors" in client.line
    set_limit(volume)
    assert client("view")[:2] == [0, "proxy"]


def test_a_view_does_not_take_a_dead_volume_for_another_file_system(on_ssd, start):
    volume, _ = on_ssd()
    client = start(volume / "folder/file")
    assert client.path == "direct" and client("read", 0, SIZE, "device")[0] == SIZE
    volume.kill()
    assert client("view")[0] == -errno.ENOTCONN and "daemon has gone" in client.line
    client.exit()


def test_a_users_own_mount_gives_it_the_ssd_in_a_rootless_container_too(
    make_ssd, make_volume, scratch, needs_root
):
    ssd = make_ssd()
    volume = make_volume(devices=[ssd.address]).format(size=None).mount()
    store(volume / "file", 1)
    volume.unmount()
    for file in (BUILD / "tests/ssd/mount.gpunvme", GPUNVME, *BUILD.glob("lib/*.so.*")):
        shutil.copy(file, scratch)
    if ENCRYPTED:
        (scratch / "key").write_bytes(KEY)
    script = f"""
        mkdir own dev && chown -R 65534 . && mount -t tmpfs none dev
        mknod -m 666 dev/fuse c 10 229 && mount --bind dev/fuse /dev/fuse
        exec {" ".join(AS_NOBODY)} sh -ec '
            ./mount.gpunvme {ssd.address} own --foreground {"-o key_file=key" * ENCRYPTED} &
            until mountpoint -q own; do kill -0 $!; sleep 0.01; done
            ./gpunvme stat --json own/file | tr -d "\\n"; echo
            unshare --user --map-root-user --net ./gpunvme stat --json own/file | tr -d "\\n"
            fusermount3 -u own && wait $!'
    """
    env = os.environ | {"LD_LIBRARY_PATH": str(scratch)}
    result = run(*OWN_NAMESPACES, "sh", "-ec", script, cwd=scratch, env=env)
    assert [json.loads(line)["path"] for line in result.stdout.splitlines()] == ["direct"] * 2


@pytest.mark.parametrize(
    "wrapper, mode",
    [([], 0o4755), (["setpriv", "--bounding-set=-fsetid", "--inh-caps=-fsetid"], 0o755)],
)
def test_roots_write_keeps_setuid_only_with_cap_fsetid(wrapper, mode, volume, start, needs_root):
    store(volume / "file", SIZE)
    (volume / "file").chmod(0o4755)
    client = start(volume / "file", wrapper=wrapper, **WRITING)
    assert client("stream_write", 0, SIZE) == [SIZE]
    assert (volume / "file").stat().st_mode & 0o7777 == mode
