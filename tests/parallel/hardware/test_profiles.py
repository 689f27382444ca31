"""Finding, saving and measuring a device's profile."""

import dataclasses
import json

import pytest
import torch

from shardmesh.collectives import Network, local_device
from shardmesh.parallel import device_profile
from shardmesh.parallel.hardware.measuring import measure_network
from shardmesh.parallel.hardware.shipped import PROFILES, profile_for
from tests.harness import on_ranks


@pytest.mark.parametrize(
    ("device", "profile"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100-PCIE-40GB", "A100 PCIe"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_finds_its_profile_by_its_name(device, profile):
    assert profile_for(device) is PROFILES.get(profile)


def test_those_that_were_measured_say_so():
    assert [name for name, profile in PROFILES.items() if profile.is_measured] == ["H100", "H200"]


def test_names_may_be_written_loosely():
    assert device_profile("a100-40gb") is PROFILES["A100 40GB"]
    with pytest.raises(ValueError, match=r"'H101' is no file, and none of .* H100, .*shardmesh measure"):
        device_profile("H101")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_the_same_profile(tmp_path, encoding):
    (profile := device_profile("A100")).save(path := tmp_path / "own.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert device_profile(path) == device_profile(str(path)) == profile


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"matmul": 0}, "matmul is a number above 0, not 0"),
        ({"bandwidth": "3e12"}, "bandwidth is a number"),
        ({"memory": float("nan")}, "memory is a number"),
        ({"matmuls": 1}, "'matmuls'"),
        ({"network": None}, '"network"'),
        ({"network": {"latency": -1}}, "latency must be"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, change, cause):
    (path := tmp_path / "own.json").write_text(json.dumps(dataclasses.asdict(device_profile("H100")) | change))
    with pytest.raises(ValueError, match=f"own.json is no profile .*{cause}"):
        device_profile(path)


@on_ranks(2)
def test_only_the_links_that_a_job_has_are_measured(group):
    usual = Network(within_node=1.0, between_nodes=2.0, latency=1e6)
    found = measure_network(group, local_device(torch.get_default_device().type), usual)
    assert (found.ranks_per_node, found.between_nodes) == (2, 2.0)
    assert found.within_node != usual.within_node and found.latency != usual.latency
    assert group.exchange(dataclasses.asdict(found)) == [dataclasses.asdict(found)] * 2
