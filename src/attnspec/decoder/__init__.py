"""Causal language models: tokens in, logits out, and a loss when given targets."""

from attnspec.decoder.cases import DecoderCase, decoder_cases
from attnspec.decoder.oracle import mean_loss, row_losses
from attnspec.decoder.probe import bind, resembles
from attnspec.decoder.subject import Decode

__all__ = ["Decode", "DecoderCase", "bind", "decoder_cases", "mean_loss", "resembles", "row_losses"]
