"""Calls a NumPy function on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def bridged(function: Callable[..., Any], tell: Callable[[str], object] = print) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        dtype = next(x.dtype for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))

        def to_tensor(x: Any) -> Any:
            if isinstance(x, dict | tuple | list):
                return [to_tensor(part) for part in (x.values() if isinstance(x, dict) else x)]
            if not isinstance(x, np.ndarray | np.generic | float):
                return None
            x = np.asarray(x)
            tensor = torch.from_numpy(x.copy() if min(x.strides, default=0) < 0 else x)
            if x.ndim and tensor.dtype == torch.float64 != dtype:  # one np.sqrt(d) promotes everything
                tell(f"For {dtype} inputs it returns float64 arrays, which were rounded to that dtype.")
                return tensor.to(dtype)
            return tensor

        tell("Tensors were passed as NumPy arrays that share their memory, and so their strides.")
        return to_tensor(function(*map(to_array, args), **{name: to_array(x) for name, x in kwargs.items()}))

    return call


def to_array(x: Any) -> Any:
    if getattr(x, "dtype", None) is torch.bfloat16:
        raise TypeError("NumPy has no bfloat16")
    return x.detach().numpy() if isinstance(x, torch.Tensor) else x
