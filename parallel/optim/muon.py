"""`Muon`: torch's optimizer of that name for sharded parameters, with AdamW for those that are not matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from shardmesh.dtensor import DTensor, dynamo
from shardmesh.dtensor.movement.aliasing import written
from shardmesh.parallel.optim import settings
from shardmesh.parallel.optim.adamw import update_with_adamw
from shardmesh.parallel.optim.fitting import fitted, fitted_state
from shardmesh.parallel.optim.rounds import update_matrices
from shardmesh.parallel.optim.shards import Shards
from shardmesh.parallel.optim.teams import Kind


class Muon(Optimizer):
    """`torch.optim.Muon` on any mesh, with AdamW for the parameters that are not matrices.

    Each matrix is orthogonalised whole, on one of the ranks that hold it. A step sends all-to-alls among the ranks that
    split a matrix and all-gathers among its replicas, so all ranks must step together.

    Muon takes 2-D parameters, and each `[e]` of a 3-D one that has several matrices with sides of at least 8. AdamW
    takes the rest, and any whose name ends in "bias". A parameter group overrides that with `"use_muon": True` or
    `False`, and with `"flatten": True` each of its parameters is one matrix whose rows are dim 0.

    Args:
        params: Parameters, named parameters or groups, the same on every rank.
        lr: The learning rate, a number or a tensor.
        weight_decay: Each step multiplies the weights by `1 - lr * weight_decay`.
        momentum: How much of the gradients' running mean a step keeps.
        nesterov: Whether to orthogonalise a blend of that mean and the gradient, and not the mean itself.
        ns_coefficients: Those of the Newton-Schulz iteration's odd polynomial, from the linear one up.
        eps: The least norm by which a matrix is divided.
        ns_steps: The number of iterations.
        adjust_lr_fn: Scales the rate by a matrix's shape. None or "original": `sqrt(max(1, rows / columns))`.
            "match_rms_adamw": `0.2 * sqrt(max(rows, columns))`, which suits a rate that was tuned for AdamW.
        adamw_lr: AdamW's rate, by default `lr`. When a scheduler changes `lr`, this changes in proportion.
        adamw_betas: AdamW's `betas`.
        adamw_eps: AdamW's `eps`.
        adamw_weight_decay: AdamW's decay, by default `weight_decay`.

    Example:
        >>> model = parallelize(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), mesh)
        >>> hidden, head = model
        >>> groups = [{"params": hidden.parameters()}, {"params": head.parameters(), "use_muon": False}]
        >>> optimizer = Muon(groups, lr=0.02, adamw_lr=3e-4)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()
        >>> print(sorted(optimizer.state[hidden.weight]))  # Muon's.
        ['momentum_buffer']
        >>> print(sorted(optimizer.state[hidden.bias]))  # AdamW's, as for all of the head.
        ['exp_avg', 'exp_avg_sq', 'step']
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_lr": adamw_lr,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "adamw_weight_decay": adamw_weight_decay,
            "use_muon": None,
            "flatten": False,
        }
        settings.check_settings(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with settings of their own. A group that is refused is not added."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not a {type(param_group).__name__}")
        settings.take_adamw_names(param_group, self.defaults)
        settings.check_settings(self.defaults | param_group)
        super().add_param_group(param_group)
        param_group.setdefault("reference_lr", float(param_group["lr"]))
        try:
            settings.check_parameters(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The groups of a state of `torch.optim.Muon` lack the settings that only this class has."""
        before = getattr(self, "param_groups", [])
        super().__setstate__(state)
        for group, own in zip(self.param_groups, before, strict=False):
            lacking = own.keys() - group.keys()
            group.update({name: own[name] for name in (*self.defaults, "reference_lr") if name in lacking})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients. Returns what `closure` does, if one is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    @dynamo.disable
    def _update(self) -> None:
        shards: dict[Kind, Shards] = {}
        sharded = []
        shares = [self._share_out(group) for group in self.param_groups]
        for index, (group, (positions, others)) in enumerate(zip(self.param_groups, shares, strict=True)):
            update_with_adamw(others, self.state, group)
            for position in positions:
                self._add_matrix(shards, index, position)
                if isinstance(parameter := group["params"][position], DTensor):
                    sharded.append(parameter)
        update_matrices(shards)
        # Dispatch has not seen these writes. FSDP tells by their count that a gathered copy is stale.
        for parameter in sharded:
            written(parameter)
        torch.autograd.graph.increment_version(sharded)

    def _share_out(self, group: dict[str, Any]) -> tuple[list[int], list[Tensor]]:
        """Of the parameters with gradients: the positions of Muon's, and AdamW's."""
        positions, others = [], []
        for position, (parameter, name) in enumerate(zip(group["params"], settings.names_of(group), strict=True)):
            if parameter.grad is None:
                continue
            if parameter.grad.is_sparse:
                raise RuntimeError("Muon takes no sparse gradients; make the embedding with sparse=False")
            state = self.state[parameter]
            if state and group["use_muon"] is None:
                # A run goes on as it began, even if only one of its optimizers was given names.
                is_for_muon = "momentum_buffer" in state
            else:
                is_for_muon = settings.is_for_muon(parameter, name, group)
            if is_for_muon:
                positions.append(position)
            else:
                others.append(parameter)
        return positions, others

    def _add_matrix(self, shards: dict[Kind, Shards], index: int, position: int) -> None:
        group = self.param_groups[index]
        parameter = group["params"][position]
        layout = parameter._layout if isinstance(parameter, DTensor) else None
        is_stack = parameter.ndim == 3 and not group["flatten"]
        kind = Kind(layout, parameter.shape, is_stack, parameter.dtype, parameter.device, index, group["ns_steps"])
        if (alike := shards.get(kind)) is None:
            alike = shards[kind] = Shards(kind, group)
        alike.positions.append(position)
        alike.weights.append(_local(parameter))
        alike.gradients.append(_local(fitted(parameter.grad, parameter)))
        alike.momenta.append(_local(fitted_state(self.state[parameter], "momentum_buffer", parameter)))


def _local(tensor: Tensor) -> Tensor:
    return tensor._current() if isinstance(tensor, DTensor) else tensor
