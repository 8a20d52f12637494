"""Installs in each way, and does the main job with the checkout hidden.

Every script runs in its own mount and PID namespaces, over overlays that vanish with them.
"""

import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from volume import BUILD, ROOT, run

pytestmark = [pytest.mark.usefixtures("needs_root"), pytest.mark.timeout(600)]

PRELUDE = """
    mkdir upper site mnt
    mount -t tmpfs none upper
    mount --bind "$SITE" site
    cp "$ROOT/tests/install/job.py" "$ROOT/examples/read_file.c" .
    head -c 3000001 /dev/urandom >data
    overlay() {
        for folder; do
            mkdir -p "upper$folder" "upper/work$folder"
            mount -t overlay none "$folder" \
                -o "lowerdir=$folder,upperdir=$PWD/upper$folder,workdir=$PWD/upper/work$folder"
        done
    }
    build() { make -C "$ROOT" B="$GPUNVME_BUILD" "$@" >&2; }
    hide_checkout() { mount -t tmpfs none "$ROOT"; }
    show_checkout() { umount "$ROOT"; }
    use_volume() {
        cp data mnt/
        gpunvme cat mnt/data | cmp - data
        gpunvme stat mnt/data | grep proxy >&2
        gpunvme run sh -c 'ls "${LD_PRELOAD%%[: ]*}"' >&2
        gpunvme key change --help >&2
    }
"""

CMAKE = """
    cmake_minimum_required(VERSION 3.16)
    project(reader C)
    find_package(gpunvme 99 QUIET)
    if(gpunvme_FOUND)
        message(FATAL_ERROR "it claims to be version 99")
    endif()
    find_package(gpunvme 0.1 REQUIRED)
    add_executable(reader read_file.c)
    target_link_libraries(reader gpunvme::gpunvme)
"""


def sandbox(scratch, script, **env):
    """Runs a script in `scratch`, and gives the lines that it prints."""
    (scratch / "CMakeLists.txt").write_text(CMAKE)
    env |= {
        "ROOT": ROOT,
        "GPUNVME_BUILD": os.path.relpath(BUILD, ROOT),
        "SITE": sysconfig.get_path("purelib"),
        "PYTHON": Path(sys.executable).resolve(),
        "PATH": f"/usr/local/bin:/usr/bin:/usr/sbin:{os.environ['PATH']}",
    }
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "LD_", "PYTHON"))}
    return run(
        *("unshare", "--mount", "--pid", "--mount-proc", "--kill-child"),
        *("bash", "-exc", f"set -o pipefail\n{PRELUDE}{script}"),
        env=inherited | {name: str(value) for name, value in env.items()},
        cwd=scratch,
        timeout=550,
    ).stdout.splitlines()


def test_the_debian_package(scratch):
    script = """
        build deb
        cp "$(ls -t "$ROOT/$GPUNVME_BUILD"/dist/*.deb | head -1)" package.deb
        overlay /usr /etc /var/lib /var/log /var/cache
        hide_checkout
        rm -f /var/lib/man-db/auto-update
        dpkg --install package.deb >&2
        dpkg-deb --field package.deb Depends

        truncate -s 64M vol.img
        mkfs -t gpunvme -q vol.img
        mount -t gpunvme vol.img mnt
        use_volume
        /usr/bin/python3 job.py mnt
        cc -o reader read_file.c $(pkg-config --cflags --libs gpunvme)
        ./reader mnt/data data >&2
        umount mnt
        fsck -t gpunvme -n "$PWD/vol.img" >&2

        dpkg --purge gpunvme >&2
        find upper/usr ! -type d -path '*gpunvme*'
    """
    depends, library, *left = sandbox(scratch, script)
    assert all(name in depends for name in ("fuse3,", "libfuse3", "liburing", "libisal", "libssl"))
    assert library.startswith("/usr/lib/") and "python" not in library
    assert left == []


def test_make_install_and_the_lines_of_fstab(scratch):
    script = """
        overlay /usr /etc /var/cache
        build install
        hide_checkout
        mkdir pair own locked
        for name in one own; do mkfs.gpunvme -q --size 32M $name.img; done
        echo a long passphrase >key
        mkfs.gpunvme -q --size 32M --key-file key --kdf-memory 8K locked.img
        mkfs.gpunvme -q --size 32M a.img b.img
        cat >/etc/fstab <<END
$PWD/one.img $PWD/mnt gpunvme defaults,noatime,_netdev,x-systemd.mount-timeout=9s 0 2
$PWD/b.img $PWD/pair fuse.gpunvme allow_other,nofail,cache=8M,device=$PWD/a.img 0 0
$PWD/own.img $PWD/own gpunvme user,noauto 0 0
$PWD/locked.img $PWD/locked gpunvme ro,key_file=$PWD/key 0 2
END
        types=fuse.gpunvme,fuseblk.gpunvme
        mounted() { findmnt --noheadings --list --types $types -o TARGET | grep -F "$PWD/"; }
        fsck -A -a -s -T </dev/null
        mount --all
        mount --all
        mounted | xargs -n1 basename | xargs
        use_volume
        cmake -S . -B cmake >&2
        cmake --build cmake >&2
        cmake/reader mnt/data data >&2
        umount mnt pair locked

        mknod -m 666 upper/fuse c 10 229
        mount --bind upper/fuse /dev/fuse
        chown nobody own own.img
        as_user() { setpriv --reuid nobody --regid nogroup --clear-groups "$@"; }
        as_user mount "$PWD/own"
        as_user stat --file-system --format %T own
        as_user umount "$PWD/own"
        mounted || echo none

        show_checkout
        build uninstall
        find upper/usr -iname '*gpunvme*' -o -name 'gnv_*'
    """
    checked, passed_over, *rest = sandbox(scratch, script)
    assert checked.startswith(f"{scratch}/one.img: clean")
    assert passed_over.startswith(f"not checked: {scratch}/locked.img: is encrypted")
    assert rest == ["mnt pair locked", "fuseblk", "none"]


def test_make_install_to_a_staged_prefix_that_then_moves(scratch):
    script = """
        prefix="$PWD/R&D's tools"
        folders=(DESTDIR="$PWD/st age" PREFIX="$prefix" LIBDIR="$prefix/lib64")
        build install "${folders[@]}"
        test ! -e "$prefix"
        cp -a "st age$prefix" "$prefix"
        build uninstall "${folders[@]}"
        find "st age" ! -type d
        hide_checkout

        PATH=$prefix/bin:$PATH
        mkfs.gpunvme -q --size 32M vol.img
        mount.gpunvme vol.img mnt
        cp data mnt/
        gpunvme cat mnt/data | cmp - data
        eval "flags=($(PKG_CONFIG_PATH=$prefix/lib64/pkgconfig pkg-config --cflags --libs gpunvme))"
        cc -o reader read_file.c "${flags[@]}"
        LD_LIBRARY_PATH=$prefix/lib64 ./reader mnt/data data >&2
        umount mnt
    """
    assert sandbox(scratch, script) == []


def test_make_install_to_a_home_whose_folders_are_links(scratch):
    script = """
        mkdir -p home dotfiles/tools/bin disk/lib
        ln -s "$PWD/dotfiles/tools/bin" "$PWD/disk/lib" home/
        export HOME=$PWD/home
        build install PREFIX='~'
        home/bin/gpunvme run true
        cmake -S . -B cmake -DCMAKE_PREFIX_PATH="$HOME" >&2
        build uninstall DESTDIR='~' PREFIX=/
        find dotfiles disk home -type f
    """
    assert sandbox(scratch, script) == []


PIP_JOB = """
    "$ROOT/$GPUNVME_BUILD/bin/mkfs.gpunvme" -q --size 32M vol.img
    "$ROOT/$GPUNVME_BUILD/bin/mount.gpunvme" vol.img mnt
    "$PYTHON" -m venv --without-pip env
    "$PYTHON" site/pip --python env/bin/python install --no-cache-dir --verbose "$WHAT" >log 2>&1 ||
        { cat log; exit 1; }
    hide_checkout
    PYTHONPATH=site env/bin/python job.py mnt numpy
    umount mnt
"""


def test_a_wheel(scratch):
    run(
        *(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"),
        *("--wheel-dir", scratch, ROOT),
        env=os.environ | {"GPUNVME_BUILD": os.path.relpath(BUILD, ROOT)},
        timeout=550,
    )
    [wheel] = scratch.glob("gpunvme-*-py3-none-linux_*.whl")
    library = zipfile.ZipFile(wheel).read("gpunvme/libgpunvme.so.0")
    kernels = BUILD / "obj/gpu/kernels.fatbin"
    assert not kernels.exists() or kernels.read_bytes() in library
    [loaded] = sandbox(scratch, PIP_JOB, WHAT=wheel)
    assert loaded.startswith(f"{scratch}/env/")


def test_pip_builds_from_git_with_only_what_the_library_needs(scratch):
    repository = scratch / "repository"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.stdout.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    script = """
        git -C repository init -q
        git -C repository add -A
        git -C repository -c user.name=test -c user.email=test@localhost commit -qm test
        overlay /usr
        rm -rf /usr/include/{fuse3,blkid,uuid,sodium*,jansson*,check.h}
        rm -f /usr/lib/*/pkgconfig/{fuse3,blkid,uuid,libsodium,jansson,check}.pc
        mv /usr/include/{liburing.h,isa-l} .
        make -C repository python-lib 2>&1 | grep apt-get || true
        mv liburing.h isa-l /usr/include
    """
    # The wheel above has the kernels and the optimiser's work, which take most of a build's time.
    advice, loaded = sandbox(
        scratch, script + PIP_JOB, WHAT=f"git+file://{repository}", NVCC="", CFLAGS="-O0"
    )
    assert advice.split() == ["apt-get", "install", "liburing-dev", "libisal-dev"]
    assert loaded.startswith(f"{scratch}/env/")
    assert "nvcc was not found" in (scratch / "log").read_text()
