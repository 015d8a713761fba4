"""Moves tensors between the specification's (B, H, L, D) and a subject's own axes.

A layout names its axes in order. E is heads and channels merged, and T is the real tokens of all samples,
packed. An axis that a layout leaves out has size one.
"""

import torch
from torch import Tensor

OURS = "BHLD"
PADDED = ("BHLD", "BLHD", "LBHD", "BLD", "LHD", "LD")
MERGED = ("BLE", "LBE", "LE")
PACKED = ("THD", "HTD")


def real_tokens(lengths: Tensor | None, size: int) -> Tensor:
    assert lengths is not None
    return torch.arange(size) < lengths[:, None]


def shape_in(layout: str, shape: tuple[int, ...], lengths: Tensor | None = None) -> tuple[int, ...]:
    sizes = dict(zip(OURS, shape, strict=True))
    sizes |= {
        "E": shape[1] * shape[3],
        "T": int(lengths.sum()) if "T" in layout and lengths is not None else 0,
    }
    return tuple(sizes[axis] for axis in layout)


def arrange(x: Tensor, layout: str, lengths: Tensor | None = None) -> Tensor:
    if layout == OURS:
        return x
    if "T" in layout:
        x = x.transpose(1, 2)[real_tokens(lengths, x.shape[2]).to(x.device)].transpose(0, 1)[None]
    shape = shape_in(layout.replace("T", "L"), x.shape)
    return x.permute(order_of(layout)).reshape(shape)


def restore(x: Tensor, layout: str, shape: tuple[int, ...], lengths: Tensor | None = None) -> Tensor:
    """The inverse of `arrange`; tokens that packing left out become zeros."""
    if layout == OURS and x.shape == shape:
        return x
    if "T" in layout:
        assert lengths is not None
        tokens = restore(x, layout.replace("T", "L"), (1, shape[1], int(lengths.sum()), shape[3]))
        padded = x.new_zeros(shape)
        padded.transpose(1, 2)[real_tokens(lengths, shape[2]).to(x.device)] = tokens[0].transpose(0, 1)
        return padded
    order = order_of(layout)
    return x.reshape([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(4)])


def order_of(layout: str) -> list[int]:
    named = layout.replace("E", "HD").replace("T", "L")
    return [OURS.index(axis) for axis in (*(a for a in OURS if a not in named), *named)]


def with_axes(layout: str, count: int) -> str:
    """The same layout for a caller who leaves out the head axis, and then the batch axis."""
    if count == 3 and len(layout) == 4:
        return "BLD"
    return "LD" if count == 2 else layout


def arrange_mask(x: Tensor, axes: str, layout: str) -> Tensor:
    """Give a 4-D mask the axes named, less those that the layout does not have."""
    absent = {"B"} - set(layout) | {"H"} - set(layout.replace("E", "H"))
    sizes = dict(zip("BHLS", x.shape, strict=True))
    named = "BHLS" if len(axes) == 4 else axes
    return x.reshape([sizes.get(axis, 1) for axis in named if axis not in absent])
