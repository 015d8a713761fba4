"""The SigLIP loss: two towers' embeddings, a temperature and a bias in, one number out."""

from attnspec.siglip.cases import Batch, SiglipCase, siglip_cases
from attnspec.siglip.probe import bind, resembles
from attnspec.siglip.subject import Loss

__all__ = ["Batch", "Loss", "SiglipCase", "bind", "resembles", "siglip_cases"]
