"""Finding mpiexec, and the flags with which it starts ranks on this node only and otherwise keeps out of the way."""

import os
import shutil
import subprocess
import sysconfig

from shardmesh.launch.run.options import LaunchError


def find_mpiexec() -> str | None:
    """`MPIEXEC` if set; else the environment's own, which goes with the library that mpi4py loads; else PATH's."""
    if chosen := os.environ.get("MPIEXEC"):
        return shutil.which(chosen)
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def family_of(version: str) -> str:
    """From what mpiexec or an MPI library says of itself. Intel's, Cray's and MVAPICH descend from MPICH."""
    return "Open MPI" if any(word in version for word in ("Open MPI", "OpenRTE", "open-mpi")) else "MPICH"


def version_of(mpiexec: str) -> str:
    return subprocess.run([mpiexec, "--version"], capture_output=True, text=True, check=False).stdout


def mpiexec_command(size: int) -> list[str]:
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise LaunchError("--mpi needs mpiexec: load your cluster's MPI, or pip install 'shardmesh[mpich]'")
    if family_of(version_of(mpiexec)) == "Open MPI":
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", f"localhost:{size}"]
    else:
        flags = ["-disable-auto-cleanup", "-launcher", "fork", "-hosts", "localhost"]
    return [mpiexec, *flags, "-n", str(size)]
