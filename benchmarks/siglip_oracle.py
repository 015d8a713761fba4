"""Checks the chunked loss and its four gradients on one large batch, and prints the process's peak memory.

python -m benchmarks.siglip_oracle [--n 32768] [--width 768]
"""

import resource
import time
from operator import itemgetter

import torch
import typer

from attnspec import assert_within
from attnspec.impl.siglip import SigLIPLoss
from attnspec.kinds.siglip.bounds import Expected
from attnspec.siglip import Batch

CONVENTIONS = {"temperature": "log", "normalisation": "inside", "float64_arithmetic": "float64"}


def main(n: int = 32_768, width: int = 768) -> None:
    torch.manual_seed(0)
    x = torch.randn(n, width)
    y = torch.randn(n, width).add_(x)
    loss = SigLIPLoss(chunk_size=1024)
    batch = Batch(x.requires_grad_(), y.requires_grad_(), loss.log_temperature, loss.bias)
    (value := loss(x, y)).backward()

    start = time.perf_counter()
    expected = Expected(batch, CONVENTIONS)
    results = {"loss": (value, expected.loss)}
    results |= {
        f"d{name}": (getattr(batch, name).grad, wanted) for name, wanted in expected.gradients().items()
    }
    for name, (actual, wanted) in results.items():
        # Strip by strip, because comparing makes several float64 copies.
        parts = [itemgetter(at) for at in (expected.strips if actual.ndim else [...])]
        ratio = max(assert_within(part(actual), wanted.map(part), name) for part in parts)
        sharp = any(wanted.map(part).is_sharp() for part in parts)
        print(f"{name}: error / bound {ratio:.2g}{'' if sharp else ', but the bound is too loose to tell'}")
        if not actual.ndim:
            print(f"  {actual.item():.9g}; the oracle gives {wanted.value.item():.9g}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    print(
        f"n = {n}, width {width}: oracle {time.perf_counter() - start:.0f} s, peak memory {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    typer.run(main)
