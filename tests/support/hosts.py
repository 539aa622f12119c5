"""Several hosts on one machine, which MPI reaches through a stand-in for ssh and joins by TCP.

With namespaces, each host has its own network stack and host name, and mpiexec runs on a switch between
them. The namespaces have no names: each lives as long as a process that waits on a pipe from us, so
none can clash with another run's or outlive a killed one. Without them, a host is a loopback address.
"""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from support.links import ADMIN_PATH, tool

MODES = ("namespaces", "loopback")

_SUBNET = "10.77.0"
_SWITCH = f"{_SUBNET}.254"

# Like sshd, it starts from an almost empty environment, so a variable arrives only if MPI forwards it.
_SSH = """#!/bin/sh
while :; do
    case $1 in -[piol]) shift 2 ;; -*) shift ;; *) break ;; esac
done
host=$1; shift
case $host in
{cases}
    *) echo "ssh: unknown host $host" >&2; exit 255 ;;
esac
exec $enter env -i PATH="$PATH" HOME="$HOME" TMPDIR={directory}/$host \\
    LD_PRELOAD="$LD_PRELOAD" KVSTORE_TEST_HOST=$host KVSTORE_TEST_JOB="$KVSTORE_TEST_JOB" sh -c "$*"
"""


@functools.cache
def namespaces_work():
    """Whether this user may make namespaces, bridges and virtual cables here."""
    script = "ip link add name switch type bridge && ip link add name one type veth peer name two"
    probe = [tool("unshare"), "--net", "--uts", "sh", "-c", f"nsenter --version && {script}"]
    try:
        done = subprocess.run(probe, env={"PATH": ADMIN_PATH}, capture_output=True, timeout=20)
    except FileNotFoundError:
        return False
    return done.returncode == 0


class _Namespace:
    def __init__(self, hostname):
        script = f"hostname {hostname} && echo ready && exec cat"
        self._holder = subprocess.Popen(
            [tool("unshare"), "--net", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n", "could not make a network namespace"
        self.pid = self._holder.pid
        self.enter = [tool("nsenter"), "--target", str(self.pid), "--net", "--uts"]

    def batch(self, program, commands, *options):
        """Run commands of `ip` or `tc` in here, and return what they print."""
        command = [*self.enter, tool(program), *options, "-batch", "-"]
        text = "".join(f"{each}\n" for each in commands)
        return subprocess.run(
            command, input=text, stdout=subprocess.PIPE, text=True, check=True, timeout=20
        ).stdout

    def ip(self, *commands):
        self.batch("ip", commands)

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Hosts:
    """A context manager for hosts with the given numbers of slots, such as Hosts((3, 1)).

    names   each host's address, which is also its name
    spec    "name:slots,...", for mpiexec or hvdrun -H
    enter   what goes before a launcher's command line, so that it can reach the hosts
    env     what goes into the launcher's environment

    `cores` has, for each host, the cores that its processes may use. `mtu` is that of the namespaces' links,
    and `congestion` their TCP's congestion control, if not the machine's.
    """

    def __init__(self, slots, mode=None, *, cores=None, mtu=1500, congestion=None):
        self.slots = tuple(slots)
        self._cores, self._mtu, self._congestion = cores, mtu, congestion
        self.mode = mode or ("namespaces" if namespaces_work() else "loopback")
        assert self.mode in MODES, f"mode is {mode!r}, not one of {MODES}"
        subnet = _SUBNET if self.mode == "namespaces" else "127.0.0"
        self.names = [f"{subnet}.{index + 2}" for index in range(len(self.slots))]
        self.spec = ",".join(f"{name}:{count}" for name, count in zip(self.names, self.slots))
        self.enter = []
        self.env = {}
        self._namespaces = {}

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="hosts-"))
        try:
            if self.mode == "namespaces":
                self._wire()
            else:
                self._prepare_loopback()
            self._write_ssh()
        except BaseException:
            self.__exit__()
            raise
        interface = "net0" if self._namespaces else "lo"
        self.env |= {
            "PATH": f"{self._directory}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": str(self._directory / "ssh"),
            "HYDRA_IFACE": interface,
            "FI_TCP_IFACE": interface,
            "OMPI_MCA_plm": "rsh",  # a machine may be set up never to launch on others
            "OMPI_MCA_btl_tcp_if_include": interface,
            "OMPI_MCA_oob_tcp_if_include": interface,
            "PRTE_MCA_prte_if_include": interface,
        }
        return self

    def __exit__(self, *exception):
        while self._namespaces:
            self._namespaces.popitem()[1].close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def cut_off(self, host):
        """Pull the cable of host number `host` at the switch: its packets vanish and nobody is told.

        A loopback host has no cable, so all its processes are stopped, which looks the same from outside.
        """
        if self._namespaces:
            self._namespaces[_SWITCH].ip(f"link set dev port{host} down")
            return
        # Other runs use the same addresses, but only ours have this folder in their environment.
        marks = [os.fsencode(self._directory), f"KVSTORE_TEST_HOST={self.names[host]}\0".encode()]
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                variables = environ.read_bytes()
                if all(mark in variables for mark in marks):
                    os.kill(int(environ.parent.name), signal.SIGSTOP)

    def links(self):
        """Both ends of every cable, as (namespace, devices): the switch's ports first, then each host."""
        ports = [f"port{index}" for index in range(len(self.names))]
        return [
            (self._namespaces[_SWITCH], ports),
            *((self._namespaces[name], ["net0"]) for name in self.names),
        ]

    def _wire(self):
        address = "address add {}/24 dev net0".format
        up = ("link set dev lo up", f"link set dev net0 mtu {self._mtu} up")
        switch = self._namespaces[_SWITCH] = _Namespace(_SWITCH)
        switch.ip("link add name net0 type bridge", address(_SWITCH), *up)
        for index, name in enumerate(self.names):
            host = self._namespaces[name] = _Namespace(name)
            switch.ip(
                f"link add name port{index} type veth peer name net0 netns {host.pid}",
                f"link set dev port{index} mtu {self._mtu} master net0 up",
            )
            host.ip(address(name), *up)
            if self._congestion:  # a namespace's sysctl takes only some of them
                host.ip(f"route replace {_SUBNET}.0/24 dev net0 congctl {self._congestion}")
        self.enter = switch.enter

    def _prepare_loopback(self):
        shim = self._directory / "loopback_host.so"
        source = Path(__file__).with_name("loopback_host.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source], check=True, timeout=60)
        self.env["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {shim}".strip()

    def _write_ssh(self):
        cases = []
        for index, name in enumerate(self.names):
            (self._directory / name).mkdir()
            enter = self._namespaces[name].enter if self._namespaces else []
            if self._cores:
                enter = [*enter, "taskset", "--cpu-list", ",".join(map(str, self._cores[index]))]
            cases.append(f"    {name}) enter='{' '.join(enter)}' ;;")
        ssh = self._directory / "ssh"
        ssh.write_text(_SSH.format(directory=shlex.quote(str(self._directory)), cases="\n".join(cases)))
        ssh.chmod(0o755)
