"""However a loss cuts its batch into chunks, the result is that of the dense formula."""

from attnspec import assert_within, assume, law
from attnspec.siglip import siglip_cases

AROUND_USUAL_CHUNKS = [31, 32, 100, 127, 128, 129, 256, 511, 513, 1024, 1025]
PLAIN = {"width": 8, "rows": "matched", "lengths": "drawn", "t": 3.0, "bias": -1.0, "float32_scalars": False}
COMMON = {**PLAIN, "grad": "all", "pairs": True, "draws": 0, "work": 1_100_000}


@law("siglip.chunks", siglip_cases(n=AROUND_USUAL_CHUNKS, **COMMON))
@law(
    "siglip.chunk_size",
    siglip_cases(needs="chunk_size", n=[2, 5, 8, 17], chunk=[1, 2, 3, 7, 8, 64], **COMMON),
)
def test_chunked_equals_dense(loss, case):
    # Large batches are costly, and the bound on a sum of n² terms is sharpest in the finest dtype.
    assume(case.chunk or case.dtype == loss.finest_dtype)
    batch = loss.batch(case)
    expected = loss.expect(batch, backward=True)
    result, gradients = loss(batch, loss.wrt(case), case.chunk), expected.gradients()
    assert_within(result.loss, expected.loss, "loss")
    for name, gradient in result.gradients().items():
        assert_within(gradient, gradients[name], f"d{name}")
