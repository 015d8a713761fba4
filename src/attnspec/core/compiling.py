"""Keeps `torch.compile` from giving up: the audit would then judge the uncompiled code."""

import contextlib
from collections.abc import Iterator

from attnspec.core.torch_private import loaded_dynamo, recompile_limits

MOST_COMPILED = 10_000  # forms of call; by default it runs all past the eighth eagerly


@contextlib.contextmanager
def compiling_every_call() -> Iterator[None]:
    if (dynamo := loaded_dynamo()) is None:
        yield
        return
    traced = dynamo.utils.counters["frames"]["total"]
    try:
        with dynamo.config.patch(dict.fromkeys(recompile_limits(dynamo), MOST_COMPILED)):
            yield
    except Exception:
        if dynamo.utils.counters["frames"]["total"] != traced:
            dynamo.reset()  # code that raised while it was traced may be skipped ever after
        raise
