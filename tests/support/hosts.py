"""Ray nodes as separate hosts: each has its own network, processes, name and disk. Needs root.

The hosts are joined by one veth pair, or by a bridge, and have no route out.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from cluster.runtime.ray_env.local import quiet_environment
from tests.support.live import wait_until

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
RAY_ADDRESS = f"{HEAD}:6379"
DISK = "/mnt"
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
_CLONE_NEWNET = 0x40000000
_START_RAY = Path(__file__).with_name("start_ray.py")


def why_unavailable():
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        return f"network namespaces need {', '.join(missing)}"
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "network namespaces need root"
    return None


class Host:
    def __init__(self, name, address, token):
        self.address = address
        # Every process of the host ends with this one, which also reaps them.
        self._keeper = subprocess.Popen([*_UNSHARE, "bash", "-c", "sleep infinity; true"])
        [init] = wait_until(psutil.Process(self._keeper.pid).children)
        wait_until(init.children)
        self.pid, self.disk = init.pid, Path(f"/proc/{init.pid}/root{DISK}")
        self.environment = {k: v for k, v in os.environ.items() if not k.endswith("_IFNAME")}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        # Its name resolves to loopback, and its first interface leads nowhere.
        self.shell(
            f"mount -t tmpfs tmpfs {DISK} && hostname {name} && "
            f"printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' > {DISK}/hosts && "
            f"mount --bind {DISK}/hosts /etc/hosts && ip link set lo up && "
            "ip link add decoy type veth peer name decoy-end && "
            "ip address add 10.88.0.1/24 dev decoy && ip link set decoy up"
        )
        self.environment |= quiet_environment(self.disk) | {
            "HOME": DISK,
            "RAY_TMPDIR": DISK,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }

    def start(self, *command, cwd=DISK):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={cwd}", *map(str, command)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *command, code=0, cwd=DISK):
        process = self.start(*command, cwd=cwd)
        out, err = process.communicate(timeout=400)
        assert process.returncode == code, f"{command} gave {process.returncode}:\n{out}\n{err}"
        return subprocess.CompletedProcess(command, code, out, err)

    def shell(self, script):
        return self.run("bash", "-c", script).stdout

    def call(self, function, *args, **options):
        """Call a function of this process with the host's network."""

        def inside():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return function(*args, **options)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def processes(self, words=""):
        found = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * (words in " ".join(process.cmdline()))
        return found

    def connections(self, name):
        """The local and the remote port of each TCP connection of the processes with this name."""
        rows = [line.split() for line in self.shell("ss -Htnp").splitlines() if name in line]
        return {tuple(int(end.rpartition(":")[2]) for end in row[3:5]) for row in rows}

    def start_ray(self, *options, before="", join=False):
        join = join or self.address != HEAD
        role = f"--address={RAY_ADDRESS}" if join else "--head --port=6379"
        self.shell(
            f"{before} python {_START_RAY} {role} --node-ip-address={self.address} "
            "--num-cpus=1 --num-gpus=0 "
            f"--object-store-memory=100000000 {' '.join(options)} > {DISK}/ray.log 2>&1 "
            f"|| {{ cat {DISK}/ray.log; false; }}"
        )

    @contextlib.contextmanager
    def unplugged(self):
        self.shell("ip link set wire down")
        try:
            yield
        finally:
            self.shell("ip link set wire up")

    @contextlib.contextmanager
    def routing_rules(self, *rules):
        self.shell(" && ".join(f"ip rule add {rule}" for rule in rules))
        try:
            yield
        finally:
            self.shell(" && ".join(f"ip rule del {rule}" for rule in rules))

    def lose_power(self):
        """Every process of Ray's dies at once. The host's network and disk stay."""
        doomed = [process for process in self.processes() if process.name() != "sleep"]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with contextlib.suppress(psutil.Error):
                    end(process)

    def close(self):
        self._keeper.kill()
        self._keeper.wait()


@contextlib.contextmanager
def two_hosts():
    """Neither runs Ray yet."""
    with contextlib.ExitStack() as stack:
        token = secrets.token_hex(32)
        head = stack.enter_context(contextlib.closing(Host("head", HEAD, token)))
        worker = stack.enter_context(contextlib.closing(Host("worker", WORKER, token)))
        wire = f"ip link add wire type veth peer name wire netns {worker.pid}"
        head.call(subprocess.run, wire.split(), check=True)
        for host in (head, worker):
            host.shell(f"ip address add {host.address}/24 dev wire && ip link set wire up")
        yield head, worker


@contextlib.contextmanager
def bare_hosts(count):
    """A switch, then hosts that know nothing of Ray and have caches of their own.

    The switch is also their gateway. It forwards nothing: see `packets_for_outside`.
    """
    with contextlib.ExitStack() as stack:
        switch, *hosts = (
            stack.enter_context(contextlib.closing(Host(f"host{n}", f"10.77.0.{n or 254}", "")))
            for n in range(count + 1)
        )
        switch.shell(
            "echo 0 > /proc/sys/net/ipv4/ip_forward && ip link add wire type bridge && "
            f"ip address add {switch.address}/24 dev wire && ip link set wire up"
        )
        for number, host in enumerate(hosts):
            wire = f"ip link add port{number} master wire up type veth peer wire netns {host.pid}"
            switch.call(subprocess.run, wire.split(), check=True)
            host.shell(
                f"ip address add {host.address}/24 dev wire && ip link set wire up && "
                f"ip route add default via {switch.address} && "
                "mount --bind /dev/null /etc/resolv.conf && rm ray_bootstrap_config.yaml"
            )
            unset = "RAY_AUTH", "RAY_USAGE", "RAY_worker", "XDG_", "HF_"
            host.environment = {
                k: v for k, v in host.environment.items() if not k.startswith(unset)
            }
        yield switch, *hosts


def packets_for_outside(switch):
    names, counts, *_ = map(str.split, switch.shell("cat /proc/net/snmp").splitlines())
    return int(counts[names.index("InAddrErrors")])
