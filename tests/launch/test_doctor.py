"""`shardmesh doctor`."""

import pytest

from shardmesh.launch import doctor
from shardmesh.launch.cli import main
from tests.harness.jobs import needs_open_mpi, open_mpi_variables


@pytest.mark.long
def test_this_machine_is_healthy(capsys):
    assert main(["doctor"]) == 0
    assert "ok     gloo   all-reduce on 2 ranks" in capsys.readouterr().out


@needs_open_mpi
def test_an_mpiexec_of_another_library_is_found(monkeypatch):
    monkeypatch.setenv("MPIEXEC", open_mpi_variables()["MPIEXEC"])
    monkeypatch.setattr(doctor, "_python", lambda *_: (True, "MPICH Version:\t5.0.2\nMPICH ABI: 1"))
    (finding,) = doctor.check_mpi()
    assert finding.status == "FAILED"
    assert "loads MPICH Version: 5.0.2" in finding.text
    assert "MPI4PY_LIBMPI" in finding.fix


@pytest.mark.parametrize(
    ("installed", "fix"),
    [([], "pip install 'shardmesh[cuda13]'"), (["cupy-cuda12x"], "pip uninstall cupy-cuda12x; pip install")],
    ids=["missing", "for-another-cuda"],
)
def test_a_wrong_cupy_comes_with_its_fix(monkeypatch, installed, fix):
    answers = iter([(True, "13.0"), (True, "8 NVIDIA H100"), (False, "No module named 'cupy'")])
    monkeypatch.setattr(doctor, "_python", lambda *_: next(answers))
    monkeypatch.setattr(doctor.importlib.metadata, "packages_distributions", lambda: {"cupy": installed})
    cuda, cupy = doctor.check_cuda()
    assert (cuda.status, cupy.status) == ("ok", "FAILED")
    assert cupy.fix.startswith(fix)
