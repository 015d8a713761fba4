"""The ways in which a kernel is offered to callers. Each takes a kernel's class and returns a function."""

import torch


def one_or_many(results):
    return results[0] if len(results) == 1 else results


def boolean(mask):
    if mask is not None and mask.dtype != torch.bool:
        raise TypeError("the mask must be boolean")
    return mask


def additive(bias):
    if bias is not None and not bias.is_floating_point():
        raise TypeError("the bias must be floating point")
    return bias


def inverse(mask):
    return None if mask is None else ~boolean(mask)


def sides(window):
    return tuple(None if side == -1 else side for side in window)


def every_option(kernel):
    def attention(
        q, k, v, mask=None, bias=None, padding_mask=None, causal=False, offset=0, window=(-1, -1), scale=None,
        softcap=None, sinks=None, query_lengths=None, key_lengths=None, dropout=0.0, training=True,
        return_weights=False, return_lse=False,
    ):  # fmt: skip
        call = kernel(
            q, k, v, mask=boolean(mask), bias=additive(bias), padding=boolean(padding_mask), causal=causal,
            offset=offset, window=sides(window), scale=scale, softcap=softcap, sinks=sinks,
            query_lengths=query_lengths, key_lengths=key_lengths, dropout=dropout, training=training,
            return_weights=return_weights, return_lse=return_lse,
        )  # fmt: skip
        return one_or_many(call.run())

    return attention


def like_torch(kernel):
    def attention(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    ):
        missing = (None,) * (4 - query.ndim)
        q, k, v = query[missing], key[missing], value[missing]
        if not enable_gqa and k.shape[1] not in (1, q.shape[1]):
            raise ValueError("grouped heads need enable_gqa")
        role = "bias" if attn_mask is not None and attn_mask.is_floating_point() else "mask"
        call = kernel(
            q, k, v, **{role: attn_mask}, dropout=dropout_p, causal=is_causal, offset=0, scale=scale
        )
        return call.run()[0][(0,) * len(missing)]

    return attention


def like_flash(kernel):
    def attention(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        return_attn_probs=False,
    ):  # fmt: skip
        output, *lse = kernel(
            *(x.transpose(1, 2) for x in (q, k, v)), dropout=dropout_p, scale=softmax_scale, causal=causal,
            window=sides(window_size), softcap=softcap, return_lse=return_attn_probs,
        ).run()  # fmt: skip
        return (output.transpose(1, 2), *lse, None) if lse else output.transpose(1, 2)

    return attention


def like_flash_varlen(kernel):
    def attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
        window_size=(-1, -1),
    ):  # fmt: skip
        if (len(q), len(k)) != (cu_seqlens_q[-1], cu_seqlens_k[-1]):
            raise ValueError("the documents must cover the tokens")
        (output,) = kernel(
            *(x.transpose(0, 1)[None] for x in (q, k, v)), query_starts=cu_seqlens_q.long(),
            key_starts=cu_seqlens_k.long(), scale=softmax_scale, causal=causal, window=sides(window_size),
        ).run()  # fmt: skip
        return output[0].transpose(0, 1)

    return attention


def like_transformers(kernel):
    def attention(
        module, query, key, value, attention_mask, scaling=None, dropout=0.0, softcap=None, s_aux=None,
        **kwargs,
    ):  # fmt: skip
        output, weights = kernel(
            query, key, value, bias=additive(attention_mask), scale=scaling, dropout=dropout, softcap=softcap,
            sinks=s_aux, training=module.training, return_weights=True,
        ).run()  # fmt: skip
        return output.transpose(1, 2).contiguous(), weights

    return attention


def contrary(kernel):
    """True blocks, the corner is the bottom right, and a window of w is causal and holds w keys."""

    def attention(q, k, v, mask=None, causal=False, sliding_window=None, dropout=0.0):
        window = (None, None) if sliding_window is None else (sliding_window - 1, 0)
        return kernel(q, k, v, mask=inverse(mask), causal=causal, window=window, dropout=dropout).run()[0]

    return attention


def tutorial(kernel):
    """True keeps in the mask, and marks filler in the padding mask."""

    def attention(q, k, v, mask=None, key_padding_mask=None):
        keep = None if mask is None else mask != 0
        return kernel(q, k, v, mask=keep, padding=inverse(key_padding_mask), return_weights=True).run()

    return attention


def fused(kernel):
    def attention(q, k, v, causal=False, sm_scale=None):
        return kernel(q, k, v, causal=causal, offset=0, scale=sm_scale).run()[0]

    return attention


def causal_only(kernel):
    def attention(q, k, v):
        if q.shape != k.shape:
            raise ValueError("self-attention only")
        return kernel(q, k, v, causal=True).run()[0]

    return attention


def decoding(kernel):
    @torch.no_grad()
    def attention(q, k, v, cache_seqlens=None, causal=False, scale=None):
        return kernel(q, k, v, key_lengths=cache_seqlens, causal=causal, scale=scale).run()[0]

    return attention
