"""Holds a rank's place in an MPICH world, and lends it to a forked process, which has torch imported already.

mpiexec runs `python mpi_place.py FOLDER` for each rank. A place is some variables and a socket to mpiexec.
"""

import json
import os
import socket
import sys
import time


def lend(folder):
    with socket.create_server(f"{folder}/place{os.environ['PMI_RANK']}", family=socket.AF_UNIX) as listener:
        borrower = listener.accept()[0]
        variables = {name: value for name, value in os.environ.items() if name.startswith(("PMI", "MPI", "HYDRA"))}
        socket.send_fds(borrower, [json.dumps(variables).encode()], [int(os.environ["PMI_FD"])])
        borrower.recv(1)


def borrow(folder, rank):
    """The place is this process's until it ends."""
    lender = socket.socket(socket.AF_UNIX)
    while lender.connect_ex(f"{folder}/place{rank}"):
        time.sleep(0.02)
    variables, (descriptor,), _, _ = socket.recv_fds(lender, 1 << 16, 1)
    os.environ.update(json.loads(variables), PMI_FD=str(descriptor))
    lender.detach()


if __name__ == "__main__":
    lend(sys.argv[1])
