"""Throttles the cables between namespaced Hosts, and reads their counters."""

import collections
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ADMIN_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def tool(name):
    return shutil.which(name, path=ADMIN_PATH) or name


class Throttle(NamedTuple):
    """A token bucket. A packet that would wait for longer than `queue_ms` is dropped."""

    bits_per_second: float
    burst_kib: int = 256
    queue_ms: float = 200

    def command(self, device):
        """For `tc`."""
        bucket = f"rate {round(self.bits_per_second)}bit burst {self.burst_kib}kb latency {self.queue_ms}ms"
        return f"qdisc replace dev {device} root tbf {bucket}"


class Links:
    def __init__(self, hosts):
        self._ends = hosts.links()
        self._throttle = None

    def throttle(self, throttle):
        """In both directions. None lifts it."""
        if throttle != self._throttle:
            command = throttle.command if throttle else "qdisc delete dev {} root".format
            self._tc(lambda devices: map(command, devices))
            self._throttle = throttle

    def counters(self):
        """Totals over the hosts: the "bytes" sent, the "drops", and TCP's under the kernel's names."""
        totals = collections.Counter()
        for namespace, _ in self._ends[1:]:
            folder = Path("/proc", str(namespace.pid), "net")
            fields = (folder / "dev").read_text().partition("net0:")[2].split()
            totals["bytes"] += int(fields[8])
            totals["drops"] += int(fields[3]) + int(fields[11])
            lines = [
                line.split()
                for name in ("snmp", "netstat")
                for line in (folder / name).read_text().splitlines()
            ]
            for names, values in zip(lines[::2], lines[1::2]):
                if names[0].startswith("Tcp"):
                    totals.update(dict(zip(names[1:], map(int, values[1:]))))
        for answer in self._tc(lambda _: ["qdisc show"], "-statistics", "-json") if self._throttle else ():
            totals["drops"] += sum(qdisc["drops"] for qdisc in json.loads(answer))
        return totals

    def _tc(self, commands_for, *options):
        """In all namespaces at once."""
        with ThreadPoolExecutor(len(self._ends)) as pool:
            return list(pool.map(lambda end: end[0].batch("tc", commands_for(end[1]), *options), self._ends))
