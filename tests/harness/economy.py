"""The tests are bound by the CPU. These settings save it, and change no result."""

import contextlib
import gc
import importlib
import os
from pathlib import Path

import torch

# For a fresh interpreter.
QUICK_START = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).with_name("site")), os.getenv("PYTHONPATH")]))
}


def configure():
    """For this process and all that it starts."""
    # Inductor would spend half a minute on trying out vector instructions and compiling their headers.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    gc.set_threshold(50_000)
    # `torch.manual_seed` formats the whole stack for each kind of device, to seed it if it should ever start.
    for device in (torch.cuda, torch.xpu, torch.mtia):
        if not device.is_available():
            device.manual_seed_all = lambda seed: None
    # A gloo thread that has pushed its rank off the core spins until that rank gives up a lock.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def with_room(function, *arguments):
    """Python keeps frames in blocks of 16 KiB, and maps one anew at each call across an edge. This makes a huge one."""
    return function(*arguments)


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 17)


def warm_up_the_compiler():
    """Its first use takes seconds of imports and tables, which ranks that are forked afterwards inherit."""
    importlib.import_module("torch.distributed.tensor")  # As torch does when it first detaches a subclass.
    from torch._dynamo import guards
    from torch._inductor import cpp_builder

    guards.profile_guard_manager = lambda *_: 0.0  # It flushes the CPU's caches, to log a time.
    flags = cpp_builder._get_optimization_cflags
    cpp_builder._get_optimization_cflags = lambda *args: ([*flags(*args)[0], "O0"], flags(*args)[1])

    with torch.random.fork_rng([]):
        x = torch.randn(3, 4, requires_grad=True)
        torch.compile(lambda x: (x @ x.t()).sin().sum(), dynamic=True)(x).backward()
    torch.compiler.reset()
