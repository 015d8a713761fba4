"""What a law of the kind `siglip` is written with."""

from attnspec.kinds.siglip.cases import Batch, SiglipCase, siglip_cases
from attnspec.kinds.siglip.subject import Loss

__all__ = ["Batch", "Loss", "SiglipCase", "siglip_cases"]
