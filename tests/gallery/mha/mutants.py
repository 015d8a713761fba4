"""Faulty modules: a right one with one step replaced."""

import copy
import math

from torch import nn
from torch.nn import functional as F

from gallery.mha import correct, faulty
from gallery.mha.correct import Block, Steps


def changed(twin, **steps):
    module = copy.deepcopy(twin)
    module.__class__ = type("Changed", (type(twin),), steps)
    return module


def mutate(name, twin, fault, cause, expect="fail", **steps):
    globals()[name] = faulty(name, changed(twin, **steps), twin, fault, cause, expect)


def hide(scores, keep, fill=-math.inf):
    return scores.masked_fill(~keep, fill)


plain = correct.separate
SCALE, LAYOUT, MASK, EDGE = (
    "scale and normaliser",
    "head and QKV layout",
    "mask meaning",
    "causal or window edge",
)
PATH, POSITIONS = "option lost on one path", "positions, padding, cache"

mutate("unscaled", plain, SCALE, "no scale", score=lambda _, q, k: q @ k.mT)
mutate("rootless", plain, SCALE, "scale 1/d", score=lambda _, q, k: q @ k.mT / 6)
mutate("model_width", plain, SCALE, "scale by model width", score=lambda _, q, k: q @ k.mT / 24**0.5)
mutate(
    "wrong_axis",
    plain,
    SCALE,
    "softmax over queries",
    weigh=lambda _, s, keep: hide(s, keep, -1e9).softmax(-2),
)
mutate(
    "merged_flat",
    plain,
    LAYOUT,
    "merged with no transpose",
    merge=lambda m, h: m.out(h.reshape(len(h), -1, 24)),
)
mutate("split_flat", plain, LAYOUT, "split with no transpose", split=lambda _, x: x.reshape(len(x), 4, -1, 6))
mutate(
    "late_edge",
    plain,
    EDGE,
    "one future key",
    rule=lambda _, ahead, causal: ahead <= (1 if causal else math.inf),
)
mutate("flag_ignored", plain, PATH, "causal ignored", rule=lambda m, ahead, _: Steps.rule(m, ahead, False))
mutate("padding_ignored", plain, MASK, "padding ignored", pad=lambda _, keep, padding: keep)
mutate("padding_of_first", plain, MASK, "one sample's padding for all", pad=lambda _, keep, p: keep & ~p[0])
mutate("masked_late", plain, MASK, "masked after the softmax", weigh=lambda _, s, keep: s.softmax(-1) * keep)
mutate("timid_fill", plain, MASK, "-30 for -inf", weigh=lambda _, s, keep: (s - 30 * ~keep).softmax(-1))
mutate(
    "keys_detached",
    plain,
    "backward only",
    "no gradient to k",
    position=lambda _, q, k, v: (q, k.detach(), v),
)
mutate("eval_dropout", plain, PATH, "dropout in eval", weigh=lambda m, *a: F.dropout(Steps.weigh(m, *a), 0.1))
mutate(
    "causal_in_training_only",
    plain,
    PATH,
    "the causal rule is lost in training",
    rule=lambda m, ahead, causal: Steps.rule(m, ahead, causal and not m.training),
)
mutate(
    "output_unused",
    plain,
    LAYOUT,
    "the output projection is never applied",
    merge=lambda _, heads: heads.transpose(1, 2).flatten(2),
)
mutate(
    "mixed_sharing",
    correct.grouped,
    LAYOUT,
    "keys and values are shared in different orders",
    share=lambda _, k, v: (k.repeat(1, 2, 1, 1), v.repeat_interleave(2, 1)),
)
mutate(
    "lopsided_window",
    correct.windowed,
    EDGE,
    "the window reaches one key further ahead than behind",
    rule=lambda _, ahead, causal: (ahead > -4) & (ahead <= (0 if causal else 4)),
)
rotary = correct.rotary
mutate("keys_unturned", rotary, POSITIONS, "only q is rotated", position=lambda m, q, k, v: (m.turn(q), k, v))
mutate("values_turned", rotary, POSITIONS, "v is rotated too", position=lambda m, *qkv: map(m.turn, qkv))
mutate("base_ignored", rotary, POSITIONS, "base 10,000", turn=lambda m, x: correct.Rotating.turn(m, x, 1e4))
mutate(
    "alibi_negated", correct.alibi, POSITIONS, "far keys favoured", slopes=lambda m: -correct.Alibi.slopes(m)
)


class OverTime(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


def normed_over_time():
    block = Block(Steps())
    block.second = OverTime()
    return block


time_norm = faulty("time_norm", normed_over_time(), correct.block, POSITIONS, "a norm runs over the sequence")
inner_scale = faulty(
    "inner_scale",
    Block(changed(plain, score=lambda _, q, k: q @ k.mT)),
    correct.block,
    SCALE,
    "the attention inside a block has no scale",
)
torch_encoder_layer = faulty(
    "torch_encoder_layer",
    nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    correct.slow_encoder_layer,
    PATH,
    "under no_grad a float mask is read as boolean",
)
