"""Kernels work in tiles and switch paths by size, so the formula is checked on both sides of every edge."""

from attnspec import law
from attnspec.kinds.attention.cases import HIDING, LENGTHS, SCORING, WIDTHS, attention_cases

# Under low scores a filler lane of zeros takes all the weight; markers show one key among thousands.
TELLING = {
    "scores": ["zero", "negative", "sparse", "rising", "falling", "spike"],
    "values": ["markers", "one_hot", "shifted"],
    "width": [4, 16],
    "value_width": None,
}
SHORT = [n for n in LENGTHS if 7 <= n <= 513]
LONG = [n for n in LENGTHS if n > 513]
BATCHED = {"batch": 2, "kv_heads": 2, "group": [1, 2], "work": 400_000}
ALONE = {"batch": 1, "kv_heads": 1, "group": 1, "width": 4, "scores": "zero", "values": "markers", "draws": 0}


@law("attention.tiles", attention_cases(**TELLING, keys=SHORT, queries=[1, 3], draws=30))
@law("attention.tiles", attention_cases(**TELLING, keys=[5, 70], queries=[*SHORT, 1025]))
@law("attention.tiles", attention_cases(**TELLING, keys=SHORT, queries=None))
@law("attention.widths", attention_cases(width=WIDTHS, keys=[2, 17, 70], queries=[1, None], scores="sparse"))
@law(
    "attention.widths", attention_cases(width=WIDTHS[-9:], value_width=None, keys=[2, 70], queries=[1, None])
)
@law("attention.long", attention_cases(**TELLING | BATCHED, keys=LONG, queries=1, draws=0))
@law(
    "attention.long",
    attention_cases(**TELLING | BATCHED | HIDING | SCORING, keys=[1025, 4097], queries=[1, 4]),
)
@law(
    "attention.long",
    attention_cases(**ALONE | {"width": [64, 128]}, keys=8192, queries=1, dtype=["float32", "float16"]),
)
@law("attention.long", attention_cases(**ALONE, causal=True, keys=300, queries=None))
@law("attention.long", attention_cases(**ALONE, causal=True, keys=2051, queries=None, dtype="float16"))
def test_size_changes_nothing(attend, case):
    attend.assert_right(case.inputs())
