"""The cache changes the cost and nothing else."""

from functools import partial

from attnspec import law
from attnspec.decoder import decode_in_parts, decoder_cases
from attnspec.kinds.decoder.diagnosis import wrong_cache

OPTIONS = {"needs": "cache", "padding": ["", "left"], "positions": [False, True]}
cached = partial(law, "decoder.cache", cause=wrong_cache)


@cached(decoder_cases(split=["prefill", "chunks", "steps"], **OPTIONS))
@cached(decoder_cases(split="chunks", length=[17, 70], batch=2, draws=0, **OPTIONS))
@cached(decoder_cases(needs="cache", split="steps", length=[33, 70], batch=2, draws=0))
@cached(
    decoder_cases(needs="cache", split="every", length=5, batch=2, padding=["", "left"], draws=0),
)
def test_the_cache_equals_the_full_forward_pass(model, case):
    case = case.but(length=min(case.length, model.capacity))
    inputs = model.inputs(case)
    whole = model.logits(case, inputs)
    for edges in case.splits():
        logits, given = decode_in_parts(model, case, inputs, edges)
        cuts = edges[1:-1] if len(edges) < 8 else f"{edges[1]} and every later token"
        model.assert_same(case, logits, whole, inputs, given, f"cached with cuts at {cuts}, logits")
