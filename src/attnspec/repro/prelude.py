"""Functions whose source is copied into reproducers, so they import nothing of ours."""
# mypy: ignore-errors

import base64
import dis
import lzma
import sys

import torch


def unpack(text, dtype, shape):
    """A tensor from its compressed bytes."""
    data = bytearray(lzma.decompress(base64.b85decode(text)))
    return torch.frombuffer(data, dtype=torch.uint8).view(dtype).reshape(shape).clone()


def put(tensor, index, value):
    tensor[index] = value
    return tensor


def tensors(result):
    """Every tensor in a result, in order."""
    if hasattr(result, "keys"):
        result = list(result.values())
    elif hasattr(type(result), "__dataclass_fields__"):
        result = [getattr(result, name) for name in result.__dataclass_fields__]
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in tensors(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def gradients(outputs, upstream, leaves):
    """The gradient of each leaf. A missing one is zero."""
    live = [(output, flow) for output, flow in zip(outputs, upstream, strict=True) if output.requires_grad]
    found = [None] * len(leaves)
    if live:
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward([o for o, _ in live], [f for _, f in live])  # checkpoints may refuse `grad`
        found = [leaf.grad for leaf in leaves]
    return [torch.zeros_like(leaf) if one is None else one for leaf, one in zip(leaves, found, strict=True)]


def check(what, actual, expected, allowed):
    """Exit if an element errs by more than rounding allows. An infinite allowance judges nothing."""
    if actual.shape != expected.shape:
        sys.exit(f"FAIL: {what} has shape {list(actual.shape)}; expected {list(expected.shape)}")
    actual, allowed = actual.detach().cpu().double(), allowed.expand_as(expected)
    wrong = ~((actual - expected).abs() <= allowed) & allowed.isfinite()
    if wrong.any():
        got, wanted, room = (x[wrong][0].item() for x in (actual, expected, allowed))
        sys.exit(f"FAIL: {what} holds {got!r}; expected {wanted!r} +- {room:.2g}")


def is_on_purpose(error):
    """Whether the subject refused with a `raise` or an `assert` of its own, which is no accident."""
    step = error.__traceback__
    while step.tb_next:
        step = step.tb_next
    code = step.tb_frame.f_code
    raised = dis.opname[code.co_code[step.tb_lasti]] == "RAISE_VARARGS"
    is_lookup = code.co_name in ("__getattr__", "__getattribute__", "__getitem__", "__missing__")
    is_own = raised and not is_lookup and not isinstance(error, NameError)
    return is_own or isinstance(error, NotImplementedError)
