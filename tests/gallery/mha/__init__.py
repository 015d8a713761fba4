"""Multi-head modules and blocks. Each faulty one changes one step of a right one."""

import sys

from gallery import register


def right(name, module):
    return register("mha", module, module=sys._getframe(1).f_globals["__name__"], name=name)


def faulty(name, module, twin, fault, cause, expect="fail"):
    facts = {"twin": twin, "fault": fault, "cause": cause, "expect": expect}
    return register("mha", module, module=sys._getframe(1).f_globals["__name__"], name=name, **facts)
