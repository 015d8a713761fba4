"""The named faults that a module may have."""

from attnspec.kinds.attention.diagnosis.faults import FAULTS
from attnspec.kinds.attention.diagnosis.option_faults import OPTION_FAULTS

# Of a window only the edges: a part of a block may declare one and leave it to the mask of the block.
MODULE_FAULTS = (*FAULTS, *(fault for fault in OPTION_FAULTS if fault.name in ("window", "sinks")))
