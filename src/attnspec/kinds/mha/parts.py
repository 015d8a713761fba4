"""Finds each attention inside a block, and whether anything else in it mixes tokens."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.errors import AuditError
from attnspec.core.torch_private import tree_map_only
from attnspec.infer.attempt import attempt
from attnspec.inside.modules import ON_CUDNN
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.declared import other_architecture, speaks_of_attention
from attnspec.kinds.mha.fit import UNKNOWN
from attnspec.kinds.mha.form import OTHER_LENGTH
from attnspec.kinds.mha.storage import indices_of, matrices_in
from attnspec.kinds.mha.subject import MultiHead


def is_inside(name: str, paths: Collection[str]) -> bool:
    return any(name.startswith(f"{path}.") for path in paths)


def pass_tokens_on(_part: nn.Module, args: Any, kwargs: Any, returned: Any) -> Any:
    """A forward hook. With no residual around it, a silent part would silence all that follows it too."""
    if not (given := tensors_in([args, kwargs])):
        return returned
    return tree_map_only(torch.Tensor, lambda t: given[0] if t.shape == given[0].shape else t, returned)


def still_mixes(block: MultiHead, case: MhaCase, silenced: Collection[str]) -> bool:
    """Whether a token feels the others, or a second sequence, once these parts' weights are all zero."""
    values = block.values.clone()
    for name, index in indices_of(block.module).items():
        if is_inside(name, silenced):
            values[index] = 0
    if block.limits.allow("context") and block.conventions["context"] == "memory":
        case = block.adapt(case.but(context=OTHER_LENGTH))
    scene, fresh = block.scene(case), block.scene(case.but(seed=case.seed + 1))
    last = (torch.arange(case.length) == case.length - 1)[:, None]
    with contextlib.ExitStack() as hooks:
        for part in map(block.copy_in(case.dtype).get_submodule, silenced):
            if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(part.register_forward_hook(pass_tokens_on, with_kwargs=True))
        before = block.within_noise(lambda s: {"output": block(case, s, values)}, case, scene, last)["output"]
        return not before.admits(block(case, fresh.but(x=scene.x.where(last, fresh.x)), values))


def find_parts(block: MultiHead, case: MhaCase, probe: Callable[[MultiHead], object]) -> None:
    """The outermost parts that fit the formula. A convolution or a recurrence is an architecture."""
    modules = {path: part for path, part in block.module.named_modules() if path}
    others = [path for path, part in modules.items() if isinstance(part, ON_CUDNN)]
    doubt = ""
    for path, module in modules.items():
        matrices = [f"{path}.{name}" for name, parameter in module.named_parameters() if parameter.ndim > 1]
        is_unused = bool(matrices) and set(matrices) <= set(block.idle)
        if matrices_in(module) < 2 or is_unused or is_inside(path, block.parts):
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            continue
        try:
            probe(part := block.part(path))
            why = part.unexplained
        except AuditError:
            why = UNKNOWN.format("it cannot be called by itself")
        if not why:
            block.parts[path] = part
        elif declared := other_architecture(module):
            others.append(path)
            block.caveats.append(f"its part {path} was judged by the laws alone, given {declared.text}")
        elif speaks_of_attention(module) and (not doubt or path.startswith(f"{doubt}.")):
            doubt, block.unexplained = path, f"in its part {path}, {why}"
    declared_parts = [path for path in others if not isinstance(modules[path], ON_CUDNN)]
    if not (block.parts or declared_parts):
        return
    if attempt(lambda: still_mixes(block, case, [*block.parts, *others]), case).value is False:
        block.unexplained = ""
    elif not doubt or any(is_inside(path, [doubt]) for path in block.parts):
        block.unexplained = UNKNOWN.format("something mixes its tokens besides the attention that was found")
