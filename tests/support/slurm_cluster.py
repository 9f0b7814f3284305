"""A real SLURM of two nodes, on the virtual hosts."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import virtual_hosts
from jobs import wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={names[0]}({addresses[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
MpiDefault=none
ReturnToService=2
NodeName={names[0]} NodeAddr={addresses[0]} CPUs=2
NodeName={names[1]} NodeAddr={addresses[1]} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def is_installed():
    return all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun")))


class Cluster:
    def __init__(self, hosts):
        self.hosts = hosts
        self.environment = os.environ | {
            "SLURM_CONF": str(hosts.folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }

    def run(self, *command, **options):
        return subprocess.run(
            self.hosts.on(0, *command),
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=90,
            **options,
        )

    @contextlib.contextmanager
    def background(self, host, *command, **options):
        words = self.hosts.on(host, *command)
        with subprocess.Popen(
            words, env=self.environment, stdin=subprocess.DEVNULL, **options
        ) as job:
            try:
                yield job
            finally:
                job.terminate()


@contextlib.contextmanager
def running():
    with virtual_hosts.two_hosts() as hosts, contextlib.ExitStack() as daemons:
        folder, cluster = hosts.folder, Cluster(hosts)
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(
                names=hosts.names, addresses=virtual_hosts.ADDRESSES, folder=folder
            )
        )
        # Nothing uses cgroups, but the default plugin insists on finding them.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = {
            "key-file": "key",
            "socket": "munge.socket",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        daemons.enter_context(cluster.background(0, "munged", "--foreground", "--force", *options))
        wait_until((folder / "munge.socket").exists)
        daemons.enter_context(cluster.background(0, "slurmctld", "-D"))
        for host in (0, 1):
            daemons.enter_context(cluster.background(host, "slurmd", "-D"))
        wait_until(lambda: cluster.run("sinfo", "-h", "-o", "%D %t").stdout == "2 idle\n", 30)
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--user=root")
            wait_until(lambda: not cluster.run("squeue", "-h").stdout, 60)
