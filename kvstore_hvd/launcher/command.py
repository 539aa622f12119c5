"""Turns a job into mpiexec's command line and environment, in the dialect of MPICH or Open MPI."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvstore_hvd.launcher import mpirun, rank
from kvstore_hvd.launcher.inputs import LaunchError
from kvstore_hvd.launcher.output import HYDRA_PATTERN

# Variables that describe one host or one login, and Open MPI's own, which it forwards by itself.
_NOT_FORWARDED = re.compile(r"_|HOSTNAME|OLDPWD|PWD|SHLVL|TMPDIR|(SSH|SLURM|SLURMD|OMPI|PMIX|PRTE)_.*")

# hvdrun may itself have been launched, as is a notebook by srun. The other MPI would not overwrite these.
_OF_AN_OUTER_JOB = re.compile(r"PMI_(SIZE|RANK)|MPI_LOCAL(NRANKS|RANKID)|OMPI_COMM_WORLD_.*")

_TCP_ONLY = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "self,sm,tcp",
    "NCCL_IB_DISABLE": "1",
}


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    env: dict[str, str]
    dropped: Sequence[str] = ()  # options of Open MPI's that this MPI has no use for


def build_launch(
    options: Namespace,
    placement: Mapping[str, int],
    mpiexec: str,
    is_open_mpi: bool,
    environ: Mapping[str, str],
    is_intel: bool = False,
) -> Launch:
    """With an empty placement, mpiexec uses this host or the scheduler's allocation."""
    env = {name: text for name, text in environ.items() if not _OF_AN_OUTER_JOB.fullmatch(name)}
    env.update(_network_variables(options))
    given = mpirun.translate(options.mpi_words, is_open_mpi, bool(placement), env)
    env.update(given.variables)
    ssh = _ssh_options(options, env) + given.ssh
    hosts = ",".join(f"{name}:{count}" for name, count in placement.items())
    argv = [mpiexec, "-n", str(sum(placement.values()) or options.num_proc)]
    if is_open_mpi:
        argv += ["--allow-run-as-root", "--oversubscribe", "--tag-output"]
        argv += _with_binding(options, given.words, {"--bind-to": "none", "--map-by": "slot"})
        argv += ["--host", hosts] if hosts else []
        if ssh:
            # Version 5 renamed the parameter.
            _append(env, "OMPI_MCA_plm_rsh_args", ssh)
            _append(env, "PRTE_MCA_plm_ssh_args", ssh)
        # Only names: every user of a host can read a command line.
        for name in env:
            if name.isidentifier() and name not in given.exported and not _NOT_FORWARDED.fullmatch(name):
                argv += ["-x", name]
    else:
        argv += [
            "-prepend-pattern",
            HYDRA_PATTERN,
            *_with_binding(options, given.words, {"-bind-to": "none"}),
        ]
        argv += _hydra_hosts(placement, hosts, is_intel)
        if ssh and hosts:
            argv += _use_ssh(ssh, env, is_intel)
    # -I and -S: the helper starts in milliseconds, and the modules beside it hide none of Python's.
    helper = [sys.executable, "-I", "-S", os.path.abspath(rank.__file__), rank.encode(options.command)]
    return Launch([*argv, *helper], env, given.dropped)


def _with_binding(options: Namespace, words: list[str], binding: dict[str, str]) -> list[str]:
    """mpiexec refuses an option given twice, so the user's replaces ours."""
    given = {word.lstrip("-") for word in words if word.startswith("-")}
    if given & {"N", "npernode", "npersocket", "pernode"}:
        given.add("map-by")
    if given & {"rankfile", "cpu-set"} or any(map(mpirun.names_cores, words)):
        given |= {"map-by", "bind-to"}
    ours = [
        word for name, value in binding.items() if name.lstrip("-") not in given for word in (name, value)
    ]
    return [*(ours if options.binding_args is None else []), *words]


def _hydra_hosts(placement: Mapping[str, int], hosts: str, is_intel: bool) -> list[str]:
    """Where one count serves all hosts, Intel's gets the form that horovodrun gives it."""
    counts = list(placement.values())
    if is_intel and counts and set(counts[:-1]) <= {max(counts)}:
        return ["-hosts", ",".join(placement), "-ppn", str(max(counts))]
    return ["-hosts", hosts] if hosts else []


def _use_ssh(ssh: list[str], env: dict[str, str], is_intel: bool) -> list[str]:
    """Returns the words for Hydra. From 23.11 on, Slurm sets it up for srun, whose option ssh refuses."""
    for name in {"HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"} & set(env):
        env[name] = env[name].replace("--external-launcher", "").strip()
    for name in {"HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"} & set(env):
        env[name] = "ssh"
    if is_intel:
        return ["-bootstrap", "ssh", "-bootstrap-exec-args", " ".join(ssh)]
    env["HYDRA_LAUNCHER"] = "ssh"
    _append(env, "HYDRA_LAUNCHER_EXTRA_ARGS", ssh)
    return []


def _network_variables(options: Namespace) -> dict[str, str]:
    """Variables, not options, so that one table serves every MPI and --mpi-args can override it."""
    variables = dict(_TCP_ONLY) if options.tcp else {}
    if interfaces := options.network_interfaces:
        takes_a_list = ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"]
        takes_a_list += ["PRTE_MCA_prte_if_include", "NCCL_SOCKET_IFNAME"]
        if options.tcp:
            # UCX's list covers InfiniBand too, which naming an Ethernet port must not turn off.
            takes_a_list.append("UCX_NET_DEVICES")
        variables.update(dict.fromkeys(takes_a_list, ",".join(interfaces)))
        variables.update(HYDRA_IFACE=interfaces[0], FI_TCP_IFACE=interfaces[0])
    return variables


def _ssh_options(options: Namespace, env: Mapping[str, str]) -> list[str]:
    words = []
    if options.ssh_port:
        if options.ssh_port > 65535:
            raise LaunchError(f"--ssh-port {options.ssh_port} is no port; ports end at 65535")
        words += ["-p", str(options.ssh_port)]
    if options.ssh_identity_file:
        key = os.path.abspath(os.path.expanduser(options.ssh_identity_file))
        if not os.path.isfile(key):
            raise LaunchError(f"--ssh-identity-file: there is no file {key}")
        if " " in key:
            raise LaunchError(
                f"--ssh-identity-file: mpiexec would split {key!r} at the space;"
                " move the key, or name it in ~/.ssh/config"
            )
        words += ["-i", key]
    # Under Slurm, srun reaches the hosts, and a time limit alone is no reason to switch to ssh.
    if options.start_timeout and (words or "SLURM_JOB_ID" not in env):
        words += ["-o", f"ConnectTimeout={options.start_timeout}"]
    return words


def _append(env: dict[str, str], name: str, words: list[str]) -> None:
    env[name] = " ".join([*words, *env.get(name, "").split()])
