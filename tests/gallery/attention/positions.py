"""Faults in which keys a query sees: corners, windows, lengths, packing and pages."""

import torch

from gallery.attention import EDGE, POSITIONS, RANGE, fault
from gallery.attention.correct import always_causal, eager, flash, online, paged, sdpa, varlen


@fault(EDGE, sdpa)
class corner_bottom_right:
    """The causal corner is the bottom right, where torch's signature says top left."""

    def prepare(self):
        self.offset = None


@fault(EDGE, flash)
class corner_top_left:
    """The causal corner is the top left, where flash-attn's signature says bottom right."""

    def prepare(self):
        self.offset = 0


@fault(EDGE, flash)
class corner_clamped:
    """With more queries than keys, the corner moves to the top left."""

    def prepare(self):
        self.offset = max(self.S - self.L, 0)


@fault(EDGE, sdpa)
class sees_one_ahead:
    """Each query sees the next key too."""

    def causal_rule(self):
        return self.j <= self.position() + 1


@fault(EDGE, always_causal)
class blind_to_itself:
    """No query but the first sees its own key."""

    def causal_rule(self):
        return self.j <= (self.position() - 1).clamp(min=0)


@fault(EDGE, sdpa)
class causal_skipped_for_one_query:
    """One query sees every key, though the corner is the top left."""

    def prepare(self):
        self.causal = self.causal and self.L > 1


@fault(EDGE, online)
class causal_only_on_first_tile:
    """Past the first tile, a whole tile of rows shares its last row's boundary."""

    def causal_rule(self):
        position = self.position()
        return self.j <= position.where(position < self.tile, position | (self.tile - 1))


@fault(EDGE, sdpa)
class causal_by_default:
    """The causal rule is on whenever the scores are square and there is no mask."""

    def prepare(self):
        self.causal = self.causal or (self.L == self.S and self.mask is None and self.bias is None)


@fault(EDGE, flash)
class window_one_short:
    """The window lacks its leftmost key."""

    def left_rule(self, reach):
        return super().left_rule(max(reach - 1, 0))


@fault(EDGE, flash)
class window_sides_swapped:
    """Without the causal rule, the window's sides are swapped."""

    def prepare(self):
        self.window = self.window if self.causal else self.window[::-1]


@fault(EDGE, flash)
class window_of_zero_unbounded:
    """A left reach of zero is taken for no limit."""

    def prepare(self):
        self.window = (self.window[0] or None, self.window[1])


@fault(EDGE, flash)
class window_ignores_corner:
    """The window's left edge counts from the top left when there are more keys."""

    def left_rule(self, reach):
        return self.j >= self.i - reach


@fault(EDGE, flash)
class window_rounded_to_tile:
    """Past the first tile, the window starts at a tile's edge."""

    def left_rule(self, reach):
        start = self.position() - reach
        return self.j >= start.where(start < self.tile, start // self.tile * self.tile)


@fault(EDGE, eager)
class negative_offset_clamped:
    """A negative offset is read as zero."""

    def prepare(self):
        self.offset = max(self.offset, 0)


@fault(POSITIONS, eager)
class offset_ignored:
    """The causal rule ignores the cache's offset."""

    def prepare(self):
        self.offset = 0


@fault(POSITIONS, eager)
class length_inclusive:
    """The key just past a sample's length is visible."""

    def prepare(self):
        self.key_lengths = None if self.key_lengths is None else self.key_lengths + 1


@fault(POSITIONS, paged)
class longest_length_for_all:
    """Every sample uses the batch's longest length."""

    def prepare(self):
        super().prepare()
        self.key_lengths = None if self.key_lengths is None else self.key_lengths.max().expand(self.B)


@fault(POSITIONS, eager)
class padding_assumed_right:
    """The padding mask is reduced to a count, as if all filler were on the right."""

    def prepare(self):
        self.padding = None if self.padding is None else self.j < self.padding.sum(-1, keepdim=True)


@fault(POSITIONS, eager)
class padding_of_first_sample:
    """Every sample uses the first one's padding."""

    def prepare(self):
        self.padding = None if self.padding is None else self.padding[:1]


@fault(POSITIONS, varlen)
class documents_see_the_past:
    """Under the causal rule, a packed document sees those before it."""

    def length_rule(self):
        return super().length_rule() | self.causal


@fault(POSITIONS, varlen)
class boundary_key_shared:
    """A document also sees the first key of the next."""

    def length_rule(self):
        own = self.document(self.i, self.query_starts)
        return super().length_rule() | (self.j == self.key_starts[own + 1])


@fault(POSITIONS, varlen)
class one_corner_for_all:
    """All documents share the causal corner of the whole pack."""

    def position(self):
        return self.i + self.S - self.L


@fault(POSITIONS, paged)
class page_table_of_first_sample:
    """From the third page on, every sample reads the first one's pages."""

    def pages_read(self, table):
        return torch.cat([table[:, :2], table[:1, 2:].expand(self.B, -1)], 1)


@fault(RANGE, always_causal)
class positions_in_dtype:
    """Positions are compared in the inputs' dtype, which merges those past 256 or 2,048."""

    def causal_rule(self):
        return self.j.to(self.dtype) <= self.position().to(self.dtype)


@fault(RANGE, flash)
class positions_in_float16:
    """The window compares positions in float16, which merges those past 2,048."""

    def left_rule(self, reach):
        return self.j.half() >= (self.position() - reach).half()
