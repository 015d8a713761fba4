"""Attention functions. Each is a kernel from `kernels.py` behind a signature from `signatures.py`.

An entry is written as a class that overrides a few steps of a kernel. Its decorator turns it into a function.
"""

from gallery import register

MASK = "Mask meaning"
LOST = "Option lost on one path"
EDGE = "Causal or window edge"
EMPTY = "Empty rows and chunks"
INEXACT = "Inexact masking"
STRIDES = "Strides and broadcasting"
TAILS = "Tile tails, thresholds"
HEADS = "Head and QKV layout"
SCALE = "Scale and normaliser"
RANGE = "16-bit range"
POSITIONS = "Positions, padding, cache"
BACKWARD = "Backward only"
GAMING = "Gaming the check"
DROPOUT = "Dropout"
PRECISION = "Lower precision"
HAZARD = "Hazard"


def publish(kernel, signature, source, **facts):
    function = signature(kernel)
    function.__name__ = function.__qualname__ = source.__name__
    function.kernel, function.signature = kernel, signature
    return register("attention", function, module=source.__module__, name=source.__name__, **facts)


def right(signature):
    return lambda kernel: publish(kernel, signature, kernel)


def fault(kind, twin):
    """Put a class's steps in place of the twin's. Its docstring is the cause."""

    def mutate(steps):
        kernel = type(steps.__name__, (steps, twin.kernel), {})
        expect = "hazard" if kind == HAZARD else "fail"
        return publish(
            kernel, twin.signature, steps, fault=kind, cause=steps.__doc__, expect=expect, twin=twin
        )

    return mutate
