"""What a law of the kind `decoder` is written with."""

from attnspec.kinds.decoder.cache import decode_in_parts
from attnspec.kinds.decoder.cases import DecoderCase, Inputs, decoder_cases
from attnspec.kinds.decoder.gradients import backward, slopes
from attnspec.kinds.decoder.layers import first_layer_to_differ
from attnspec.kinds.decoder.leaks import assert_blind, gradient_to
from attnspec.kinds.decoder.loss import losses
from attnspec.kinds.decoder.oracle import mean_loss, row_losses
from attnspec.kinds.decoder.subject import Decode

__all__ = [
    "Decode",
    "DecoderCase",
    "Inputs",
    "assert_blind",
    "backward",
    "decode_in_parts",
    "decoder_cases",
    "first_layer_to_differ",
    "gradient_to",
    "losses",
    "mean_loss",
    "row_losses",
    "slopes",
]
