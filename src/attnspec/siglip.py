"""The SigLIP loss: two towers' embeddings, a temperature and a bias in, one number out."""

from attnspec.kinds.siglip.cases import Batch, SiglipCase, siglip_cases
from attnspec.kinds.siglip.probing import bind, resembles
from attnspec.kinds.siglip.subject import Loss

__all__ = ["Batch", "Loss", "SiglipCase", "bind", "resembles", "siglip_cases"]
