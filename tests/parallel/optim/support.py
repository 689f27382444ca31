"""Parameters with given placements, and torch's optimizers on whole copies of them."""

import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.parallel import Muon
from tests.dtensor.oracle import place, whole
from tests.harness import seeded


class OneDevice:
    """`torch.optim.Muon` on each matrix of `matrices`, and `torch.optim.AdamW` on `others`. Both are dicts by name."""

    def __init__(self, matrices, others=None, adamw=None, flatten=False, **options):
        self.weights = {name: whole(x.detach()).clone() for name, x in {**matrices, **(others or {})}.items()}
        self.flatten = flatten
        self.parts = {name: self.cut(self.weights[name]) for name in matrices}
        self.optimizers = [torch.optim.Muon([part for parts in self.parts.values() for part in parts], **options)]
        if others:
            self.optimizers.append(torch.optim.AdamW([self.weights[name] for name in others], **adamw))

    def cut(self, x):
        return list(x) if x.ndim == 3 and not self.flatten else [x.flatten(1)]

    def step(self, gradients):
        for name, gradient in gradients.items():
            gradient = None if gradient is None else gradient.clone()
            if name not in self.parts:
                self.weights[name].grad = gradient
                continue
            for index, part in enumerate(self.parts[name]):
                part.grad = None if gradient is None else self.cut(gradient)[index]
        for optimizer in self.optimizers:
            optimizer.step()

    def assert_matches(self, parameters):
        """To the rounding of float32."""
        for name, parameter in parameters.items():
            got, want = whole(parameter.detach()).to(self.weights[name].device), self.weights[name]
            assert_close(got, want, rtol=1e-6, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}")


def placed(mesh, cases):
    """A parameter for each `(shape, *placements)`."""
    return {
        f"{index} {shape} {placements}": nn.Parameter(place(seeded(shape, seed=index), mesh, *placements))
        for index, (shape, *placements) in enumerate(cases)
    }


def draw_gradients(parameters, seed):
    """Gives each parameter a gradient that is laid out as it is, and returns the whole ones."""
    gradients = {}
    for index, (name, x) in enumerate(parameters.items()):
        gradients[name] = gradient = seeded(x.shape, seed=1000 * (seed + 1) + index, dtype=x.dtype)
        gradient = place(gradient, x.device_mesh, *x.placements) if hasattr(x, "placements") else gradient.clone()
        x.grad = gradient.to(x.device)
    return gradients


def assert_steps_as_one_device(parameters, group=None, **options):
    """All of them are Muon's."""
    options = {"lr": 0.1} | options
    group = {"use_muon": True} | (group or {})
    optimizer = Muon([{"params": list(parameters.values()), **group}], **options)
    reference = OneDevice(parameters, flatten=group.get("flatten", False), **options)
    for seed in range(2):
        reference.step(draw_gradients(parameters, seed))
        optimizer.step()
    reference.assert_matches(parameters)
    return optimizer
