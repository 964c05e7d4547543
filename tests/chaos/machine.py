"""What a broker runs on: a network namespace, an XFS volume and a clock. These need root.

A process that performs runs moves to an empty network namespace first, so the switch and the
addresses below exist nowhere else, and the kernel removes them all when the run's processes end.
"""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from launcher.system import Failure, run, spawn, wait_for

CLIENTS = "10.0.0.100"
VOLUME_BYTES = 512 << 20
CLONE_NEWNET = 0x40000000


def make_switch() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise Failure(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    steps = ["link add switch type bridge", f"address add {CLIENTS}/24 dev switch"]
    # A bridge otherwise takes the address of one of its ports, and these come and go.
    steps += ["link set switch address 02:00:00:00:00:64 up", "link set lo up"]
    run("ip", "-batch", "-", stdin="\n".join(steps))


class Network:
    def __init__(self, id: int, stack: contextlib.ExitStack) -> None:
        self.host = f"10.0.0.{id}"
        # The namespace lasts as long as this process, through the broker's restarts.
        holder = spawn(["unshare", "--net", "cat"])
        stack.callback(holder.communicate)
        self.namespace = namespace = f"/proc/{holder.pid}/ns/net"
        wait_for("a namespace", lambda: not os.path.samefile(namespace, "/proc/self/ns/net"))
        self.enter = ["nsenter", f"--net={namespace}"]
        port = f"port{id}"
        # The same hardware address in each run keeps the clients' neighbour table true.
        peer = ["eth0", "address", f"02:00:00:00:00:{id:02x}", "netns", holder.pid]
        run("ip", "link", "add", port, "type", "veth", "peer", "name", *peer)
        stack.callback(run, "ip", "link", "delete", port)
        run("ip", "link", "set", port, "master", "switch", "up")
        steps = [f"address add {self.host}/24 dev eth0", "link set eth0 up", "link set lo up"]
        run(*self.enter, "ip", "-batch", "-", stdin="\n".join(steps))

    def drop(self, *matches: str) -> None:
        """Drops each arriving packet that fits one of these nftables expressions."""
        rules = "".join(f"{match} drop\n" for match in matches)
        chain = f"chain input {{\ntype filter hook input priority 0\n{rules}}}"
        run(*self.enter, "nft", "-f", "-", stdin=f"table ip chaos {{\n{chain}\n}}\n")

    def heal(self) -> None:
        run(*self.enter, "nft", "flush", "ruleset")


class Clock:
    """The wall clock alone, through libfaketime."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.set(0)
        if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
            raise Failure("this needs libfaketime")
        switches = ["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"]
        self.enter = ["env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={path}"]
        self.enter += [f"{switch}=1" for switch in switches]

    def set(self, ahead_days: int) -> None:
        draft = self.path.with_suffix(".draft")
        draft.write_text(f"{ahead_days:+}d\n")
        draft.rename(self.path)

    def clean_up_after(self, pid: int) -> None:
        """libfaketime leaves these behind, and they would stop the next process with that id."""
        for name in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
            Path("/dev/shm", name).unlink(missing_ok=True)


class Volume:
    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        backing = path.with_suffix(".backing")
        self.path, self.image = path, backing / "image"
        self.data, self.ballast = path / "data", path / "ballast"
        for folder in (path, backing):
            folder.mkdir()
            stack.callback(folder.rmdir)
        # In memory, so that the brokers' syncs do not queue for the host's one disk.
        run("mount", "-t", "tmpfs", "-o", f"size={VOLUME_BYTES}", "tmpfs", backing)
        stack.callback(subprocess.call, ["umount", "--lazy", "--quiet", backing])
        self.image.touch()
        os.truncate(self.image, VOLUME_BYTES)
        run("mkfs.xfs", "-q", self.image)
        self.mount()
        stack.callback(subprocess.call, ["umount", "--lazy", "--quiet", path])

    def mount(self) -> None:
        # A shut-down file system can linger for a moment after it is unmounted.
        self.insist("mount", "-o", "loop,nouuid", self.image, self.path)

    def remount(self) -> None:
        # A killed broker's rings hold its files for a moment longer.
        self.insist("umount", self.path)
        self.mount()

    def insist(self, *command: str | Path) -> None:
        what = " ".join(map(str, command))
        wait_for(what, lambda: subprocess.run(command, capture_output=True).returncode == 0)

    def cut_power(self) -> None:
        """From now on nothing reaches the disk, and what was not synced is gone."""
        run("xfs_io", "-x", "-c", "shutdown", self.path)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Every write hangs meanwhile."""
        try:
            run("fsfreeze", "--freeze", self.path)
            yield
        finally:
            run("fsfreeze", "--unfreeze", self.path)

    def fill(self) -> None:
        with self.ballast.open("ab", buffering=0) as ballast:
            size, step = ballast.tell(), VOLUME_BYTES
            while step >= 4096:
                try:
                    os.posix_fallocate(ballast.fileno(), size, step)
                    size += step
                except OSError:
                    step //= 2
            # A write that fails makes XFS take back what it had set aside for growing files.
            with contextlib.suppress(OSError):
                while True:
                    ballast.write(bytes(4096))

    def make_room(self) -> None:
        self.ballast.unlink()
