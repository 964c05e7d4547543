"""The faults. Each begins on a whole cluster, undoes itself, and returns what it did.

All stay within the promise: each record keeps a good copy, and most clocks are right.
"""

import contextlib
import signal
import time
from collections.abc import Callable

from . import damage, wire
from .load import PARTITIONS, TOPIC
from .machine import CLIENTS
from .stage import QUORUM_PORT, Machine, Stage

Fault = Callable[[Stage], str]
# A little more than `broker.session.timeout.ms`, so that some faults end as the node is fenced.
LONGEST_S = 2.8
# Three times what is promised, so that a busy machine passes.
HUNG_DISK_S = 15


def leader(stage: Stage) -> Machine:
    """Of any partition, so also a coordinator."""
    partitions = stage.cluster.wait_until_whole()
    return stage.nodes[partitions[stage.random.choice(sorted(partitions))].leader - 1]


def controller(stage: Stage) -> Machine:
    return stage.nodes[stage.cluster.controller().id - 1]


def victim(stage: Stage) -> Machine:
    return stage.random.choice([leader, leader, controller])(stage)


def others(stage: Stage, node: Machine) -> list[Machine]:
    return stage.random.sample([it for it in stage.nodes if it is not node], stage.brokers - 1)


def outage(stage: Stage) -> str:
    """Lets some time pass, or demands that the other nodes carry on."""
    if stage.random.random() < 1 / 3:
        stage.wait_for_writes()
        return ", until writes resumed"
    stage.linger(stage.random.choice([0.3, LONGEST_S]))
    return ""


def kill(stage: Stage, node: Machine) -> str:
    node.kill()
    how_long = outage(stage)
    stage.cluster.start([node])
    return f"{node}{how_long}"


def kill_leader(stage: Stage) -> str:
    return kill(stage, leader(stage))


def kill_controller(stage: Stage) -> str:
    return kill(stage, controller(stage))


def start_in_any_order(stage: Stage, nodes: list[Machine]) -> str:
    order = stage.random.sample(nodes, len(nodes))
    for node in order:
        node.start()
        stage.linger(0.3)
    stage.cluster.start([])
    return f"started in the order {[node.id for node in order]}"


def kill_two(stage: Stage) -> str:
    nodes = stage.random.sample(stage.nodes, 2)
    for node in nodes:
        node.kill()
        stage.linger(LONGEST_S / 2)
    return start_in_any_order(stage, nodes)


def kill_all(stage: Stage) -> str:
    for node in stage.nodes:
        node.signal(signal.SIGKILL)
    stage.cluster.kill()
    return start_in_any_order(stage, stage.nodes)


def pause(stage: Stage) -> str:
    node = victim(stage)
    node.signal(signal.SIGSTOP)
    how_long = outage(stage)
    node.signal(signal.SIGCONT)
    return f"{node}{how_long}"


def sever(node: Machine, peers: list[Machine], only: str = "") -> None:
    for peer in peers:
        node.network.drop(f"ip saddr {peer.network.host} {only}")
        peer.network.drop(f"ip saddr {node.network.host} {only}")


def heal(stage: Stage) -> None:
    for node in stage.nodes:
        node.network.heal()


def isolate(stage: Stage) -> str:
    node = victim(stage)
    sever(node, others(stage, node))
    node.network.drop(f"ip saddr {CLIENTS}")
    how_long = outage(stage)
    heal(stage)
    return f"{node}{how_long}"


def split(stage: Stage) -> str:
    """Clients still reach every node, so a deposed leader goes on getting writes."""
    node = victim(stage)
    peers = others(stage, node)
    match stage.random.randrange(5):
        case 0 | 1:
            sever(node, peers)
            what = "from all peers"
        case 2:
            sever(node, peers[:1])
            what = f"from {peers[0]}"
        case 3:
            sever(node, peers, f"tcp dport {QUORUM_PORT}")
            what = "from the quorum alone"
        case _:
            node.network.drop(
                *(f"ip saddr {p.network.host} tcp dport {stage.peer_port}" for p in peers)
            )
            what = "from its followers alone"
    stage.linger(0.8)
    stage.linger(LONGEST_S)
    heal(stage)
    return f"{node} {what}"


def fill_disk(stage: Stage) -> str:
    node = victim(stage)
    position = node.log.stat().st_size

    def has_noticed() -> bool:
        for volume in node.volumes():
            volume.fill()
        return node.has_logged("No space left", position)

    stage.cluster.wait_for(f"{node} to run out of space", has_noticed)
    stage.linger(LONGEST_S)
    for volume in node.volumes():
        volume.make_room()
    return str(node)


def freeze_disk(stage: Stage) -> str:
    node = victim(stage)
    witness = others(stage, node)[0]

    def is_left_behind() -> bool:
        return all(node.id not in p.isr for p in wire.metadata(witness.address).values())

    with contextlib.ExitStack() as stack:
        for volume in node.volumes():
            stack.enter_context(volume.frozen())
        if stage.random.random() < 1 / 3:
            stage.linger(LONGEST_S)
            return str(node)
        stage.cluster.wait_for(f"the frozen {node} to leave the ISRs", is_left_behind, HUNG_DISK_S)
        stage.wait_for_writes()
    return f"{node}, until writes resumed"


def move_clock(stage: Stage) -> str:
    """Further than any default retention. Half the time, nodes also restart while it is wrong."""
    node = stage.random.choice(stage.nodes)
    days = stage.random.choice([8, 8, 400, -8])
    node.clock.set(days)
    # Every check for expiry comes round in this time.
    time.sleep(1)
    beside = ""
    if stage.random.random() < 0.5:
        fault = stage.random.choice([kill_leader, kill_all, roll])
        beside = f", with {fault.__name__}: {fault(stage)}"
    stage.settle()
    node.clock.set(0)
    return f"{node} by {days:+} days{beside}"


def wipe_disk(stage: Stage) -> str:
    node = victim(stage)
    node.kill()
    node.wipe()
    stage.cluster.start([node])
    return str(node)


def roll(stage: Stage) -> str:
    order = stage.random.sample(stage.nodes, stage.brokers)
    for node in order:
        node.stop()
        stage.cluster.start([node])
        stage.cluster.wait_until_whole()
    return f"in the order {[node.id for node in order]}"


def black_out(nodes: list[Machine]) -> None:
    # Frozen first, since a machine without power does not get to see its disk fail.
    for node in nodes:
        node.signal(signal.SIGSTOP)
    for node in nodes:
        for volume in node.volumes():
            volume.cut_power()
        node.kill()
    for node in nodes:
        for volume in node.volumes():
            volume.remount()


def cut_power(stage: Stage) -> str:
    node = victim(stage)
    black_out([node])
    how_long = outage(stage)
    stage.cluster.start([node])
    return f"{node}{how_long}"


def cut_power_beside_pause(stage: Stage) -> str:
    """The paused node falls behind, so the third may hold the only whole copy."""
    node = leader(stage)
    paused = others(stage, node)[0]
    paused.signal(signal.SIGSTOP)
    stage.linger(LONGEST_S + 0.5)
    black_out([node])
    paused.signal(signal.SIGCONT)
    stage.cluster.start([node])
    return f"{node}, with {paused} paused"


def cut_all_power(stage: Stage) -> str:
    black_out(stage.nodes)
    return start_in_any_order(stage, stage.nodes)


def grow(stage: Stage) -> str:
    stage.nodes[0].stop()
    stage.configure(is_lone=False)
    order = start_in_any_order(stage, stage.nodes)
    replicas = [[(partition + i) % 3 + 1 for i in range(3)] for partition in range(PARTITIONS)]

    def is_assigned() -> bool:
        address = stage.nodes[0].address
        wire.reassign(address, TOPIC, replicas)
        view = wire.metadata(address)
        return all(len(view[TOPIC, partition].replicas) == 3 for partition in range(PARTITIONS))

    stage.cluster.wait_for("the reassignment to begin", is_assigned)
    return order


BROKER_FAULTS: list[Fault] = [
    kill_leader,
    kill_controller,
    kill_two,
    kill_all,
    pause,
    isolate,
    split,
    fill_disk,
    wipe_disk,
    roll,
    cut_power,
    cut_power_beside_pause,
    cut_all_power,
    freeze_disk,
    move_clock,
    damage.remove_segments,
    damage.flip_bits,
]
