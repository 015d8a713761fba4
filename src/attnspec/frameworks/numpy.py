"""Calls a NumPy function on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

HELD_BY_TORCH = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


def bridged(function: Callable[..., Any], tell: Callable[[str], object]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        dtype = next(x.dtype for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))

        def to_tensor(x: Any) -> Any:
            if isinstance(x, dict | tuple | list):
                return [to_tensor(part) for part in (x.values() if isinstance(x, dict) else x)]
            if not is_array(x) or np.asarray(x).dtype not in HELD_BY_TORCH:
                return None
            x = np.asarray(x)
            can_share = all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)
            tensor = torch.from_numpy(x if can_share else x.copy())
            if x.ndim and tensor.dtype == torch.float64 != dtype:  # one np.sqrt(d) promotes everything
                tell(f"For {dtype} inputs it returns float64 arrays, which were rounded to that dtype.")
                return tensor.to(dtype)
            return tensor

        tell("Tensors were passed as NumPy arrays that share their memory, and so their strides.")
        return to_tensor(function(*map(to_array, args), **{name: to_array(x) for name, x in kwargs.items()}))

    return call


def to_array(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if x.dtype is torch.bfloat16:
        raise TypeError("NumPy has no bfloat16")
    if not x.is_cpu:
        raise TypeError("NumPy arrays are on the CPU; leave out --device")
    return x.detach().numpy()


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray | np.generic | float)
