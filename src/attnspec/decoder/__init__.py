"""Causal language models: tokens in, logits out, and a loss when given targets."""

from attnspec.decoder.cache import decode_in_parts
from attnspec.decoder.cases import DecoderCase, Inputs, decoder_cases
from attnspec.decoder.layers import first_layer_to_differ
from attnspec.decoder.leaks import assert_blind, gradient_to
from attnspec.decoder.loss import losses
from attnspec.decoder.oracle import mean_loss, row_losses
from attnspec.decoder.probe import bind, resembles
from attnspec.decoder.subject import Decode

__all__ = [
    "Decode",
    "DecoderCase",
    "Inputs",
    "assert_blind",
    "bind",
    "decode_in_parts",
    "decoder_cases",
    "first_layer_to_differ",
    "gradient_to",
    "losses",
    "mean_loss",
    "resembles",
    "row_losses",
]
