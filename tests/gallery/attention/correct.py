"""Right attention functions that differ in method, signature and convention."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from gallery import register
from gallery.attention import right, signatures
from gallery.attention.kernels import Eager, Flash, Online, SplitKV


@right(signatures.every_option)
class eager(Eager):
    """Everything in float32 or better."""


@right(signatures.like_torch)
class sdpa(Eager):
    """The same behind torch's signature."""


@right(signatures.like_torch)
class eager_in_float64(Eager):
    def precision(self):
        return torch.float64


class InDtype(Eager):
    """Every tensor is stored in the inputs' dtype, and only the softmax runs in float32."""

    def product(self):
        return self.q @ self.spread(self.k).mT * self.factor()

    def add_bias(self, scores):
        return (scores if self.bias is None else scores + self.bias.expand(self.shape)).to(self.precision())

    def mix(self, weights, values):
        return weights.to(self.dtype) @ values.to(self.dtype)


@right(signatures.like_torch)
class eager_in_dtype(InDtype):
    pass


@right(signatures.like_transformers)
class transformers_eager(InDtype):
    pass


@right(signatures.tutorial)
class textbook(Eager):
    def softmax(self, scores):
        empty = (scores == -math.inf).all(-1, keepdim=True)
        return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0), None


@right(signatures.every_option)
class online(Online):
    pass


@right(signatures.fused)
class online_16(Online):
    tile = 16


@right(signatures.like_torch)
class online_128_rounded_weights(Online):
    tile = 128

    def mix(self, weights, values):
        return weights.to(self.dtype).to(values.dtype) @ values


@right(signatures.like_torch)
class base_two(Online):
    """log₂e is folded into the scale and the bias."""

    def factor(self):
        return super().factor() * math.log2(math.e)

    def add_bias(self, scores):
        if self.bias is None:
            return scores
        return scores + self.bias.to(scores.dtype).expand(self.shape) * math.log2(math.e)

    def exp(self, x):
        return x.exp2()


@right(signatures.every_option)
class split_kv(SplitKV):
    pass


@right(signatures.like_torch)
class scale_in_q(Eager):
    def product(self):
        return (self.q * self.factor()).to(self.precision()) @ self.keys().mT


@right(signatures.fused)
class scale_in_k(Online):
    def product(self):
        return self.queries() @ self.spread((self.k * self.factor()).to(self.precision())).mT


@right(signatures.fused)
class root_of_scale_in_both(Eager):
    def product(self):
        root = abs(self.factor()) ** 0.5
        q, k = self.q * math.copysign(root, self.factor()), self.k * root
        return q.to(self.precision()) @ self.spread(k.to(self.precision())).mT


@right(signatures.every_option)
class recomputing(Flash):
    pass


@right(signatures.like_flash)
class flash(Flash):
    tile = 128


@right(signatures.like_flash_varlen)
class varlen(Eager):
    """All documents are one long sequence, under a block-diagonal mask."""

    def document(self, token, starts):
        return torch.searchsorted(starts, token, right=True) - 1

    def position(self):
        return self.i + (self.key_starts - self.query_starts)[self.document(self.i, self.query_starts) + 1]

    def length_rule(self):
        return self.document(self.i, self.query_starts) == self.document(self.j, self.key_starts)


@right(signatures.contrary)
class other_conventions(Eager):
    """Heads are grouped in a cycle and share their dropout, and float64 is computed in float32."""

    def precision(self):
        return torch.float32

    def spread(self, x):
        return x.repeat(1, self.H // self.Hkv, 1, 1)

    def kept(self):
        return super().kept()[:, :1]


@right(signatures.fused)
class half_only(Flash):
    tile = 32

    def prepare(self):
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise TypeError("only float16 and bfloat16")
        if self.D % 8 or self.v.shape[3] != self.D:
            raise ValueError("one head width, a multiple of 8")
        if self.L % self.tile or self.S % self.tile:
            raise ValueError(f"lengths must be multiples of {self.tile}")


@right(signatures.causal_only)
class always_causal(Online):
    pass


@right(signatures.decoding)
class paged(Online):
    """Keys and values are written to scattered pages, and read back through a table."""

    page = 16

    def pages_read(self, table):
        return table

    def through_pages(self, x):
        pages = pad(x, (0, 0, 0, -self.S % self.page)).transpose(1, 2).unflatten(1, (-1, self.page))
        order = torch.randperm(self.B * pages.shape[1], generator=torch.Generator().manual_seed(self.S))
        table = order.view(self.B, -1)
        pool = torch.empty_like(pages.flatten(0, 1))
        pool[table] = pages
        return pool[self.pages_read(table)].flatten(1, 2)[:, : self.S].transpose(1, 2)

    def prepare(self):
        self.k, self.v = self.through_pages(self.k), self.through_pages(self.v)


def torch_math(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


register("attention", torch_math, module=__name__, name="torch_math")
