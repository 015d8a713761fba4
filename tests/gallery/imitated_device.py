"""A GPU imitated on the CPU: tensors whose storage is marked, under the rules that a real one enforces.

It refuses mixed devices, and an index out of range poisons it for good. `mps` has no float64, and `cuda` has
two cards and TF32. A backward pass runs as on a CPU.
"""

import contextlib
import re
import sys
import weakref
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnspec.core.autodiff import tensors_in
from attnspec.diagnose.roundings import to_tf32
from attnspec.inside.recorder import is_unchanged

CPU = torch.device("cpu")
ASSERTED = "CUDA error: device-side assert triggered"
PRODUCTS = {"linear", "matmul", "__matmul__", "bmm", "mm", "scaled_dot_product_attention"}
ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "backward"}
INDEXING = {"__getitem__", "__setitem__"}


class Device(TorchFunctionMode):
    def __init__(self, matmul_tf32, cudnn_tf32):
        super().__init__()
        self.homes = weakref.WeakKeyDictionary()
        self.rounded = (PRODUCTS if matmul_tf32 else set()) | ({"conv1d"} if cudnn_tf32 else set())
        self.current, self.poisoned, self.peak = 0, False, 0

    def home(self, tensor):
        return self.homes.get(tensor.untyped_storage(), CPU)

    def named(self, name):
        device = torch.device(name)
        if device.type == "cpu" or device.index is not None:
            return device
        return torch.device(device.type, self.current if device.type == "cuda" else 0)

    def settle(self, result, device):
        for tensor in tensors_in(result) if device != CPU else ():
            if device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            self.homes[tensor.untyped_storage()] = device
            self.peak = max(self.peak, tensor.untyped_storage().nbytes())
        return result

    def synchronize(self, *_):
        if self.poisoned:
            raise RuntimeError(ASSERTED)

    @contextlib.contextmanager
    def as_current(self, name):
        before, self.current = self.current, self.named(name).index
        try:
            yield
        finally:
            self.current = before

    def moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype = self.home(tensor), tensor.dtype
        for given in (*args, *kwargs.values()):
            if isinstance(given, Tensor):
                device, dtype = self.home(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, str | torch.device):
                device = self.named(given)
        if {device, self.home(tensor)} != {CPU}:
            self.synchronize()
        layout = kwargs.get("memory_format", torch.preserve_format)
        return self.settle(
            tensor.to(dtype, copy=copy or device != self.home(tensor), memory_format=layout), device
        )

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            attribute = func.__self__.__name__
            if attribute not in ("device", "is_cpu", "is_cuda"):
                return func(*args)
            home = self.home(args[0])
            return home if attribute == "device" else attribute == f"is_{home.type}"
        if name in ("to", "type_as"):
            return self.moved(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self.moved(args[0], name)
        if name == "grad":
            pairs = zip(func(*args, **kwargs), args[1], strict=True)
            return tuple(g if g is None else self.settle(g.clone(), self.home(leaf)) for g, leaf in pairs)
        if name in ACROSS_DEVICES or compares_with_a_recording():
            return func(*args, **kwargs)
        tensors = tensors_in([args, kwargs])
        homes = {self.home(x) for x in tensors if x.ndim or self.home(x) != CPU}  # a CPU scalar goes anywhere
        if name in INDEXING and self.home(args[0]) != CPU:  # and so does an index
            homes -= {CPU}
        if kwargs.get("device") is not None:
            homes, kwargs["device"] = {self.named(kwargs["device"])}, CPU
        if len(homes) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {homes}")
        if homes <= {CPU}:
            return func(*args, **kwargs)
        self.synchronize()
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a device tensor to numpy")
        if name in self.rounded:
            args = [*map(in_tf32, args[:2]), *args[2:]]
        try:
            return self.settle(func(*args, **kwargs), homes.pop())
        except (IndexError, RuntimeError) as error:
            by_tensor = any(x.dtype == torch.long for x in tensors)
            self.poisoned |= by_tensor and bool(re.search("out of (range|bounds)", str(error)))
            self.synchronize()
            raise


def compares_with_a_recording():
    """A recording copies whole storages, and this imitation does not see where those go."""
    return sys._getframe(2).f_code is is_unchanged.__code__


def in_tf32(x):
    return x + (to_tf32(x.detach(), nearest=False) - x.detach()) if x.dtype == torch.float32 else x


@contextlib.contextmanager
def imitated(*, matmul_tf32=False, cudnn_tf32=False):
    device = Device(matmul_tf32, cudnn_tf32)
    cuda = {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "device": device.as_current,
        "current_device": lambda: device.current,
        "memory_reserved": lambda index: index == device.current,
        "max_memory_allocated": lambda index: device.peak,
        "synchronize": device.synchronize,
        "get_device_name": lambda index: "an imitation",
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda index: None,
        "set_rng_state": lambda state, index: None,
    }
    with mock.patch.multiple(torch.cuda, **cuda), device:
        yield device
