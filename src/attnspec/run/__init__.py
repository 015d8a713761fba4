"""From a target to a report: loading, binding, checking, and the workers that isolate them."""
