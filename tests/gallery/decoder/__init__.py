"""Language models. Each is a class that overrides a few steps of the transformer in `correct.py`."""

from gallery import register

LEAK = "Causal or window edge"
LOST = "Option lost on one path"
INEXACT = "Inexact masking"
EMPTY = "Empty rows and chunks"
TAILS = "Tile tails, thresholds"
POSITIONS = "Positions, padding, cache"
LABELS = "Label shift, denominator"


def right(model):
    return register("decoder", model, module=model.__module__, name=model.__name__)


def fault(kind):
    """The class's base is its right twin, and its docstring is the cause."""

    def publish(model):
        facts = {"fault": kind, "cause": model.__doc__, "expect": "fail", "twin": model.__base__}
        return register("decoder", model, module=model.__module__, name=model.__name__, **facts)

    return publish
