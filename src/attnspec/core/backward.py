"""Runs a backward pass in the way that its graph allows."""

from typing import Any

import torch
from torch import Tensor


def graph_of(output: Tensor) -> set[Any]:
    """Every operation that autograd recorded on the way to `output`."""
    nodes: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return nodes


def differentiate(scalar: Tensor, leaves: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Reentrant checkpointing refuses `autograd.grad`, and hands its gradients over through `.grad` alone."""
    nodes = graph_of(scalar)
    if not any("checkpoint" in type(node).__name__.lower() for node in nodes):
        return torch.autograd.grad(scalar, leaves, allow_unused=True)
    reached = [*leaves, *(node.variable for node in nodes if hasattr(node, "variable"))]
    before = [(leaf, leaf.grad) for leaf in reached]
    try:
        for leaf in reached:
            leaf.grad = None
        torch.autograd.backward(scalar)
        return tuple(leaf.grad for leaf in leaves)
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient
