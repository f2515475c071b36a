"""Run the recipe for several hosts across network namespaces, with delay, loss and a partition.

It needs Linux, iproute2 and the right to make user namespaces. Everything runs inside new
namespaces that have no route out. Each host has a TUN device, and this process is the network.
"""

import argparse
import contextlib
import fcntl
import hashlib
import os
import random
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HOSTS, SUBNET, DELAY, LOSS = 3, "10.77.0", 0.005, 0.01
STEPS, CUT_AFTER, TIMEOUT, PATIENCE = 24, 8, 20, 600
COMPUTE, MEASURED_STEPS = 0.030, 40
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def shell(*command: str) -> None:
    subprocess.run(command, check=True)


class Network(threading.Thread):
    """Passes each packet to the host that it is for, `delay` seconds later, unless it is lost."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(daemon=True)
        self.delay, self.loss, self.cut_off, self.lost = 0.0, 0.0, 0, 0
        self.devices: dict[int, int] = {}
        names = [f"{SUBNET}.{host} host{host}\n" for host in range(1, HOSTS + 1)]
        (scratch / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        shell("mount", "--bind", str(scratch / "hosts"), "/etc/hosts")
        shell("mount", "-t", "tmpfs", "tmpfs", "/run")  # where iproute2 keeps its namespaces
        for host in range(1, HOSTS + 1):
            self.devices[host] = os.open("/dev/net/tun", os.O_RDWR)
            name, request = f"host{host}", struct.pack("16sH22x", b"eth0", TUN_WITHOUT_HEADER)
            fcntl.ioctl(self.devices[host], TUNSETIFF, request)
            shell("ip", "netns", "add", name)
            shell("ip", "link", "set", "eth0", "netns", name)
            shell("ip", "-n", name, "link", "set", "eth0", "addrgenmode", "none")
            shell("ip", "-n", name, "address", "add", f"{SUBNET}.{host}/24", "dev", "eth0")
            shell("ip", "-n", name, "link", "set", "eth0", "mtu", "9000", "up")
            shell("ip", "-n", name, "link", "set", "lo", "up")

    def run(self) -> None:
        queue: deque[tuple[float, int, bytes]] = deque()
        while True:
            wait = max(queue[0][0] - time.monotonic(), 0) if queue else None
            for device in select.select(list(self.devices.values()), [], [], wait)[0]:
                packet = os.read(device, 65536)
                source, target = packet[15], packet[19]  # the last byte of each IPv4 address
                if self.cut_off in (source, target) or random.random() < self.loss:
                    self.lost += 1
                elif target in self.devices:
                    queue.append((time.monotonic() + self.delay, self.devices[target], packet))
            while queue and queue[0][0] <= time.monotonic():
                os.write(*queue.popleft()[1:])


class Job:
    """A rank on each host: under the documented torchrun command if it `restarts`."""

    def __init__(self, folder: Path, hosts: int, program: str, port: int, restarts: bool) -> None:
        folder.mkdir()
        self.logs = [folder / f"host{host}.log" for host in range(1, hosts + 1)]
        self.agents = []
        for host, log in enumerate(self.logs, 1):
            torchrun = [
                *("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, "-m"),
                *("torch.distributed.run", f"--nnodes={hosts}", "--nproc-per-node=1"),
                *("--max-restarts=3", "--rdzv-id=job", "--rdzv-backend=c10d"),
                f"--rdzv-endpoint=host1:{port}",
            ]
            alone = [f"RANK={host - 1}", f"WORLD_SIZE={hosts}", "MASTER_ADDR=host1"]
            command = [
                *("ip", "netns", "exec", f"host{host}", "unshare", "--uts"),
                *("sh", "-c", f'hostname host{host} && exec "$@"', "sh"),
                *("env", "GLOO_SOCKET_IFNAME=eth0", "OMP_NUM_THREADS=1"),
                *(torchrun if restarts else [*alone, f"MASTER_PORT={port}", sys.executable]),
                *(__file__, f"--program={program}", f"--folder={folder}"),
            ]
            with log.open("w") as file:
                self.agents.append(subprocess.Popen(command, stdout=file, stderr=file))

    def lines(self, start: str = "") -> list[str]:
        every = [line for log in self.logs for line in log.read_text().splitlines()]
        return [line for line in every if line.startswith(start)]

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or any(agent.poll() for agent in self.agents):
                sys.exit("\n".join([*self.lines(), f"FAILED while waiting for {what}."]))
            time.sleep(0.05)

    def results(self) -> list[str]:
        self.wait_until("the end", lambda: all(agent.poll() == 0 for agent in self.agents))
        return self.lines("result")


@contextlib.contextmanager
def launched(*args: Any) -> Iterator[Job]:
    job = Job(*args)
    try:
        yield job
    finally:
        for agent in job.agents:
            agent.terminate()  # torchrun then ends its rank
        for agent in job.agents:
            agent.wait()


def check_recovery(network: Network, scratch: Path) -> None:
    with launched(scratch / "calm", HOSTS, "train", 29400, True) as job:
        (expected,) = job.results()
    print(f"On a perfect network: {expected}", flush=True)

    network.delay, network.loss = DELAY, LOSS
    with launched(scratch / "troubled", HOSTS, "train", 29401, True) as job:
        job.wait_until("a save", lambda: job.lines(f"saved step {CUT_AFTER}"))
        network.cut_off = HOSTS
        job.wait_until("the errors", lambda: len(job.lines("error")) == HOSTS)
        network.cut_off = 0
        (actual,) = job.results()
        print(*job.lines("error"), *job.lines("resumed"), sep="\n")
    print(f"With delay, {network.lost} packets lost and a partition: {actual}", flush=True)
    if actual != expected:
        sys.exit("FAILED: the results differ.")


def measure_overlap(network: Network, scratch: Path) -> None:
    network.delay, network.loss = DELAY, 0.0
    with launched(scratch / "overlap", 2, "overlap", 29402, False) as job:
        print(*job.results(), sep="\n")


def batch_of(seed: int) -> Any:
    import torch

    draws = torch.rand(256, 8, generator=torch.Generator().manual_seed(seed))
    return (100_000**draws).long()


def train(cluster: Any, folder: Path) -> None:
    layer = cluster.embedding_bag("item", 16, "sum", lr=0.1, admit_after=2, ttl=9, capacity=500)
    with contextlib.suppress(FileNotFoundError):
        cluster.load(folder / "checkpoint")
        print(f"resumed rank {cluster.rank} from step {cluster.steps}", flush=True)
    batches = (batch_of(s * cluster.trainers + cluster.rank) for s in range(cluster.steps, STEPS))
    for ids in cluster.overlap(batches, lambda ids: {layer: ids}):
        layer(ids).sin().sum().backward()
        cluster.step()
        if cluster.steps % 4 == 0:
            cluster.save(folder / "checkpoint", delta=True)
            print(f"saved step {cluster.steps}", flush=True)
    ids, counts = layer.table.ids(), layer.table.counts()
    parts = [ids, layer.table.read(ids), layer.table.read(ids, "sum")]
    digest = hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()
    if cluster.rank == 0:
        print(f"result {digest[:16]}, {counts}", flush=True)


def overlap(cluster: Any, _: Path) -> None:
    import torch

    matrix, batches = torch.randn(256, 256), [batch_of(seed) for seed in range(MEASURED_STEPS)]

    def waiting(layer: Any, loop: Any) -> float:
        """The mean ms of a step beyond its computation, once TCP's windows have opened."""
        starts = []
        for ids in loop:
            starts.append(time.perf_counter())
            loss, until = layer(ids).sum(), time.perf_counter() + COMPUTE
            while time.perf_counter() < until:
                matrix @ matrix
            loss.backward()
            cluster.step()
        return 1e3 * ((starts[-1] - starts[8]) / len(starts[9:]) - COMPUTE)

    for name, policies in (("no policies", {}), ("capacity", {"capacity": 5000})):
        layer = cluster.embedding_bag(name, 16, "sum", **policies)
        plain = waiting(layer, batches)
        hidden = waiting(layer, cluster.overlap(batches, lambda ids, layer=layer: {layer: ids}))
        print(
            f"result with {name}: a {1e3 * COMPUTE:.0f} ms step waits {plain:.1f} ms, or "
            f"{hidden:.1f} ms with overlap, which hides {1 - hidden / plain:.0%}",
            flush=True,
        )


def run_rank(program: Callable[[Any, Path], None], folder: Path) -> None:
    import torch.distributed as dist

    from padless.distributed import Cluster, ClusterError

    dist.init_process_group("gloo")
    try:
        with Cluster.from_process_group(servers=1, timeout=TIMEOUT, shared_memory=False) as cluster:
            cluster.serve() if cluster.is_server else program(cluster, folder)
    except ClusterError as error:
        sys.exit(f"error: {error}")
    dist.destroy_process_group()


def main() -> None:
    checks = {"recovery": check_recovery, "overlap": measure_overlap}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks, help="by default, both")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--program", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.program:
        run_rank({"train": train, "overlap": overlap}[args.program], args.folder)
    elif not args.isolated:  # every process in these namespaces ends with the first
        isolated = ["--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]
        again = [sys.executable, *sys.argv, "--isolated"]
        os.execvp("unshare", ["unshare", *isolated, "--mount-proc", *again])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            (network := Network(Path(scratch))).start()
            for name in [args.only] if args.only else checks:
                checks[name](network, Path(scratch))


if __name__ == "__main__":
    main()
