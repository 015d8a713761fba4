"""At the lengths of real contexts, chosen rows are checked exactly. Only a deep audit can afford these."""

from attnspec import law
from attnspec.core.trial import remark
from attnspec.kinds.attention.cases import CONTEXT, attention_cases
from attnspec.kinds.attention.contexts import longest_affordable
from attnspec.kinds.attention.rows import CHOSEN_ROWS, assert_rows_right, telling_rows

HUGE = {"batch": 1, "kv_heads": 1, "group": 1, "width": 8, "value_width": None, "values": "markers"}
HUGE |= {"deep_only": True, "draws": 0, "work": 2 * CONTEXT**2}
TELLING = {"scores": ["zero", "negative", "rising", "falling", "spike"]}


@law("attention.long", attention_cases(**HUGE, **TELLING, keys=CONTEXT, queries=[1, 3]))
@law("attention.long", attention_cases(**HUGE, **TELLING, keys=5, queries=CONTEXT))
def test_one_long_axis_changes_nothing(attend, case):
    attend.assert_right(case.inputs())


@law(
    "attention.long",
    attention_cases(**HUGE, keys=CONTEXT, queries=None, scores="rising", causal=True, dtype="float32"),
)
def test_a_whole_context_attends_to_itself(attend, case):
    inputs = longest_affordable(attend, case).inputs()
    output = attend(inputs).output
    rows = telling_rows(output, CHOSEN_ROWS, case.seed)
    assert_rows_right(output, inputs, attend.conventions, rows)
    remark(f"self-attention ran on {output.shape[2]:,} tokens, and was checked on rows {rows.tolist()}")
