"""Functions whose source is copied into reproducers, so they import nothing of ours."""
# mypy: ignore-errors

import base64
import copy
import lzma
import multiprocessing
import os
import sys
import tempfile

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
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in tensors(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def copy_of(module):
    """A deep copy, also of tensors that have a history or no values yet."""

    class Copying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.__deepcopy__ and torch.nn.parameter.is_lazy(args[0]):
                return type(args[0])()
            if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
                return copy.deepcopy(args[0].detach(), args[1])
            return func(*args, **(kwargs or {}))

    with Copying():
        return copy.deepcopy(module)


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


def check_no_gradient(model, tokens, keywords, logits_at, seed, scales, hidden, watched):
    """Exit if the logits at `watched` send a gradient to the embeddings at `hidden`."""

    def gradient(scale):
        nudges, copied = [], copy_of(model)

        def nudge(_, given, output):
            if nudges or not any(ids.equal(tokens) for ids in tensors(given)):
                return output
            nudges.append(torch.zeros_like(output, requires_grad=True))
            return output + nudges[0]

        for part in copied.modules():
            if isinstance(part, torch.nn.Embedding):
                part.register_forward_hook(nudge)
        torch.manual_seed(seed)
        logits = tensors(copied(tokens, **keywords))[logits_at]
        flow = scale * torch.randn_like(logits) * watched[..., None]
        return gradients([logits], [flow], nudges)[0][hidden].double().nan_to_num(0, 0, 0) / scale

    first = gradient(1)
    # What rounding leaves of terms that cancel changes with the scale. A leak does not.
    if all((gradient(scale) - first).norm() < first.norm() / 2 for scale in scales):
        sys.exit(f"FAIL: the logits send a gradient of {first.abs().max():.2g} to hidden tokens")


def recall_after_training(
    loss, scalars, features, noise, steps, rate, fresh_pairs, seed, n, width, normalise
):
    """Train two linear towers and the loss's own scalars, and return recall@1 on fresh pairs."""
    generator, unit = torch.Generator().manual_seed(seed), torch.nn.functional.normalize
    towers = torch.randn(2, features, width, generator=generator) / features**0.5
    offsets = torch.randn(2, 1, width, generator=generator) / features**0.5

    def embed(n):
        drawn = torch.randn(3, n, features, generator=generator)
        return torch.baddbmm(offsets, drawn[0] + noise * drawn[1:], towers)

    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in (towers, offsets, *scalars)], lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(*(unit(embed(n), dim=-1) if normalise else embed(n))).backward()
        optimizer.step()
    x, y = unit(embed(fresh_pairs), dim=-1)
    return ((x @ y.T).argmax(-1) == torch.arange(fresh_pairs)).double().mean().item()


def on_ranks(functions, timeout):
    """Run each function as a gloo rank on the loopback interface, and stack their results."""

    def live(rank, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = torch.distributed.FileStore(f"{folder}/store", len(functions))
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=len(functions))
        torch.save([tensor.detach().double() for tensor in functions[rank]()], f"{folder}/{rank}")
        torch.distributed.barrier()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=live, args=(rank, folder)) for rank in range(len(functions))]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(timeout)
            rank.kill()
        if any(rank.exitcode != 0 for rank in ranks):
            sys.exit("FAIL: a rank raised, crashed or hung")
        results = [torch.load(f"{folder}/{rank}") for rank in range(len(ranks))]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]
