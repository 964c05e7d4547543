"""What a broker runs on: a network namespace and an XFS volume of its own. These need root.

`ci/chaos` starts this process in an empty network namespace, so the switch and the addresses
below exist nowhere else, and the kernel removes them all when the run's processes end.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from .system import Failure, run, spawn, wait_for

CLIENTS = "10.0.0.100"
VOLUME_BYTES = 1 << 30


def make_switch() -> None:
    if [line.split()[1] for line in run("ip", "-o", "link", "show", "up").splitlines()]:
        raise Failure("this needs a network namespace of its own: start it through ci/chaos")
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
        namespace = f"/proc/{holder.pid}/ns/net"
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


class Volume:
    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path, self.image = path, path.with_suffix(".image")
        self.data, self.ballast = path / "data", path / "ballast"
        path.mkdir()
        stack.callback(path.rmdir)
        self.image.touch()
        stack.callback(self.image.unlink)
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
