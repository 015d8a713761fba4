"""Every trace, and the file that holds it."""

from pathlib import Path

from . import attention, decoder, multihead, rotary, siglip

DIRECTORY = Path(__file__).parent / "traces"


def derive_files() -> dict[str, str]:
    """Derive every trace afresh, and return the text of each file by its name."""
    traces = [trace for part in (attention, multihead, rotary, decoder, siglip) for trace in part.traces()]
    files = {f"{trace.id}.json": trace.to_json() for trace in traces}
    if len(files) != len(traces):
        raise ValueError("two traces share an id")
    return files
