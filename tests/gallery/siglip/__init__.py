"""SigLIP losses. An entry is a function or a module; a faulty one's docstring is its cause."""

from gallery import register

DIVISOR = "Divisor and weights"
LABELS = "Labels and signs"
ROWS = "Normalisation"
RANGE = "Large logits"
CHUNKS = "Chunks"
BACKWARD = "Backward only"
PRECISION = "Lower precision"
RANKS = "Ranks"
PROMISES = "Promises and offers"
HAZARD = "Hazard"


def publish(subject, **facts):
    return register("siglip", subject, module=subject.__module__, name=subject.__name__, **facts)


def right(**options):
    """`options` are fields of `Options`."""
    return lambda subject: publish(subject, options=options)


def fault(kind, twin, **options):
    expect = "hazard" if kind == HAZARD else "fail"
    return lambda subject: publish(
        subject, fault=kind, cause=subject.__doc__, expect=expect, twin=twin, options=options
    )
