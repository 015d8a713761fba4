"""Reads a port's results. A file's size, shape and type are checked before any of its values are read."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from attnspec.core.errors import AuditError
from attnspec.vectors.manifest import Entry, reading, require_at_most

HEADER_ALLOWANCE, WIDEST = 2**16, 8  # bytes: of a header, and of an element
TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
TYPES |= {"U16": "uint16", "I16": "int16"}
# NumPy has no bfloat16 and C has no 16-bit float, so those arrive widened, or as their bits.
BITS = ("uint16", "int16", "void16")
ACCEPTED = {
    "float64": ("float64",),
    "float32": ("float32", "float64"),
    "float16": ("float16", "float32", "float64", *BITS),
    "bfloat16": ("bfloat16", "float32", "float64", *BITS),
}


def file_names(case: Entry) -> list[str]:
    return [f"{case['id']}.safetensors", *(f"{case['id']}.{name}.npy" for name in case["results"])]


def read_results(folder: Path, case: Entry) -> dict[str, Tensor]:
    """Those of the case's results that are there."""
    together, *apart = (folder / name for name in file_names(case))
    found = from_safetensors(together, case) if together.exists() else {}
    for name, path in zip(case["results"], apart, strict=True):
        if path.exists():
            if name in found:
                raise AuditError(f"Both {together} and {path} hold {name}. Remove the stale one.")
            found[name] = from_npy(path, case, name)
    return {name: as_numbers(tensor, case, name) for name, tensor in found.items()}


def largest_file(case: Entry, *names: str) -> int:
    return HEADER_ALLOWANCE + WIDEST * sum(int(math.prod(case["results"][name]["shape"])) for name in names)


def from_safetensors(path: Path, case: Entry) -> dict[str, Tensor]:
    with reading(path):
        require_at_most(path, largest_file(case, *case["results"]))
        with safe_open(path, "pt") as file:
            held = file.keys()
            names = [name for name in case["results"] if name in held]
            if not names:
                raise ValueError(f"it has no tensor named {' or '.join(case['results'])}, only {held}")
            for name in names:
                header = file.get_slice(name)
                require_form(
                    case, name, header.get_shape(), TYPES.get(header.get_dtype(), header.get_dtype())
                )
            return {name: file.get_tensor(name).clone() for name in names}


def from_npy(path: Path, case: Entry, name: str) -> Tensor:
    with reading(path):
        require_at_most(path, largest_file(case, name))
        try:
            array = np.lib.format.open_memmap(path, mode="r")  # which, unlike np.load, knows no pickle or zip
        except ValueError as error:
            raise ValueError(f"it is truncated, or is no .npy file of numbers ({error})") from None
        require_form(case, name, list(array.shape), array.dtype.name)
        if surplus := path.stat().st_size - array.offset - array.nbytes:
            raise ValueError(f"it has {surplus:,} bytes more than its header's shape and type account for")
        numbers = array.view("<u2") if array.dtype.kind == "V" else array
        return torch.from_numpy(np.array(numbers, dtype=numbers.dtype.name, order="C"))


def require_form(case: Entry, name: str, shape: list[int], dtype: str) -> None:
    wanted, accepted = case["results"][name]["shape"], ACCEPTED[case["dtype"]]
    if shape != wanted and (shape, wanted) != ([1], []):  # not every library has tensors without axes
        raise ValueError(f"{name} has shape {shape}; expected {wanted}")
    if dtype not in accepted:
        raise ValueError(f"{name} is {dtype}; a {case['dtype']} case takes {', '.join(accepted)}")


def as_numbers(tensor: Tensor, case: Entry, name: str) -> Tensor:
    numbers = tensor if tensor.is_floating_point() else tensor.view(getattr(torch, case["dtype"]))
    return numbers if case["results"][name]["shape"] else numbers.reshape(())
