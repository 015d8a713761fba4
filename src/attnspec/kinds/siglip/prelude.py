"""Functions whose source is copied into a loss's scripts, so they import nothing of ours."""
# mypy: ignore-errors

import multiprocessing
import os
import sys
import tempfile

import torch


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
