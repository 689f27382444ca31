"""The things that a training script does, each written once for the parallel model and for one device's."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from shardmesh import checkpoint
from shardmesh.parallel import FSDPModule
from tests.harness import seeded
from tests.parallel.fsdp.oracle import whole
from tests.parallel.programs.models import WIDTH

ACTIONS, WEIGHTS = [], []


class Script:
    """One side's state. Both sides draw the same choices from their own `rng`."""

    def __init__(self, model, rng, share=None, folder=None):
        self.model, self.rng, self.share, self.folder = model, rng, share, folder
        make = rng.choice([_sgd, _adam])
        self.optimizer = make(model.parameters(), foreach=rng.random() < 0.5)
        self.graphs, self.saved, self.has_assigned = [], None, False

    def batch(self):
        x = seeded(4, 3, WIDTH, seed=self.rng.randrange(1000), dtype=torch.float64)
        return x if self.share is None else self.share(x)

    def module(self):
        return self.model.get_submodule(self.rng.choice([name for name, _ in self.model.named_modules()]))

    def parameter(self):
        """Reached by attribute."""
        layer = self.rng.choice([m for m in self.model.modules() if isinstance(m, nn.Linear | nn.LayerNorm)])
        return getattr(layer, self.rng.choice(["weight", "bias"]))

    def like(self, parameter):
        return seeded(*parameter.shape, seed=self.rng.randrange(1000), dtype=torch.float64) / 4


def _sgd(parameters, foreach):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5, weight_decay=0.1, foreach=foreach)


def _adam(parameters, foreach):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, foreach=foreach)


def action(weight):
    def register(function):
        ACTIONS.append(function)
        WEIGHTS.append(weight)
        return function

    return register


@action(4)
def forward(script):
    seen, name = [], script.rng.choice(script.model.hookable)
    with script.model.get_submodule(name).register_forward_hook(lambda module, args, output: seen.append(output)):
        result = script.model(script.batch())
    script.graphs.append((result, seen[0]))
    return {"rows": result}


@action(3)
def evaluate(script):
    with script.rng.choice([torch.no_grad, torch.inference_mode])():
        return {"rows": script.model(script.batch())}


LOSSES = [
    lambda model, result, caught: result.square().mean(),
    lambda model, result, caught: caught.square().mean(),
    lambda model, result, caught: result.square().mean() + whole(caught.sin().mean()),
    lambda model, result, caught: whole(F.linear(result, model.first.weight)).square().mean(),
    lambda model, result, caught: model.head(result).square().mean(),
    lambda model, result, caught: result.mean() + sum(whole(p.square().sum()) for p in model.parameters()) / 10,
]


@action(5)
def backward(script):
    if not script.graphs:
        forward(script)
    index, keeps = script.rng.randrange(len(script.graphs)), script.rng.random() < 0.2
    loss = script.rng.choice(LOSSES)(script.model, *(script.graphs[index] if keeps else script.graphs.pop(index)))
    if loss.requires_grad:
        loss.backward(retain_graph=keeps)
    return {"requires_grad": loss.requires_grad}


@action(3)
def freeze_or_thaw(script):
    target = script.rng.choice([script.parameter, script.module])()
    target.requires_grad_(script.rng.random() < 0.6)


def before_a_write(script):
    """Mostly, a script is done with its graphs by the time that it changes weights."""
    if script.rng.random() < 0.9:
        script.graphs.clear()


@action(3)
def edit(script):
    before_a_write(script)
    parameter, way = script.parameter(), script.rng.randrange(4)
    values = script.like(parameter)
    if way == 0:
        parameter.data.add_(values)
    elif way == 1:
        parameter.data = parameter.data * 0.5 + values
        script.has_assigned |= bool(script.graphs)
    elif way == 2:
        with torch.no_grad():
            parameter.clamp_(-0.3, 0.3)
    else:
        nn.init.constant_(parameter, 0.1)


@action(2)
def accumulate(script):
    """One device has nothing to postpone."""
    what, syncs = script.rng.choice(["gradient_sync", "gradient_sync", "all_reduce"]), script.rng.random() < 0.4
    if isinstance(script.model, FSDPModule):
        getattr(script.model, f"set_requires_{what}")(syncs)


@action(0.5)
def keep_gathered(script):
    reshards = script.rng.random() < 0.3
    if isinstance(script.model, FSDPModule):
        script.model.set_reshard_after_backward(reshards)


@action(2)
def zero_grad(script):
    owner = script.rng.choice([lambda: script.optimizer, lambda: script.model, script.module])()
    owner.zero_grad(set_to_none=script.rng.random() < 0.7)


@action(3)
def step(script):
    before_a_write(script)
    if script.rng.random() < 0.3:
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.5)
    script.optimizer.step()


@action(0.3)
def hook_a_parameter(script):
    if (parameter := script.parameter()).requires_grad:
        parameter.register_hook(lambda gradient: None if gradient is None else gradient.tanh())


@action(1)
def read_gradients(script):
    gradients = {name: whole(p.grad) for name, p in script.model.named_parameters()}
    # Only by reducing a gradient that was held back do the ranks learn that none of them used its parameter.
    for name, parameter in script.model.named_parameters():
        if parameter.grad is None and gradients[name] is not None:
            assert not gradients[name].any()
            gradients[name] = None
    return gradients


@action(1)
def read_weights(script):
    return {name: whole(p.detach()) for name, p in script.model.named_parameters()}


def _state(script):
    return dict(zip(("model", "optimizer"), checkpoint.get_state_dict(script.model, script.optimizer), strict=True))


@action(0.7)
def save(script):
    """The parallel model goes through files, and one device's stays in memory."""
    script.saved = script.rng.choice(["weights", "all"]), None
    if script.saved[0] == "weights":
        script.saved = "weights", copy.deepcopy(script.model.state_dict())
    elif script.folder is None:
        script.saved = "all", copy.deepcopy(_state(script))
    else:
        checkpoint.save(_state(script), checkpoint_id=script.folder)


@action(1)
def load(script):
    if script.saved is None:
        return
    before_a_write(script)
    kind, state = script.saved[0], copy.deepcopy(script.saved[1])
    if kind == "weights":
        script.model.load_state_dict(state)
        return
    if state is None:
        checkpoint.load(state := _state(script), checkpoint_id=script.folder)
    checkpoint.set_state_dict(
        script.model, script.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
