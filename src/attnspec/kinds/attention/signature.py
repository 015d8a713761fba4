"""Which of a subject's parameters plays which role."""

from dataclasses import dataclass
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.infer.signatures import (
    REQUIRED,
    assign_roles,
    keyword_only,
    parameters_of,
    positional_only,
    takes_any_keyword,
)
from attnspec.kinds.attention.apis import APIS, apis_like

TENSORS = {
    "q": "q query queries xq query_states",
    "k": "k key keys xk key_states",
    "v": "v value values xv value_states",
}
OPTIONS = {
    "module": "module",
    "mask": "mask attn_mask attention_mask att_mask keep keep_mask bool_mask allowed visible",
    "bias": "bias attn_bias attention_bias additive_mask score_bias position_bias pos_bias",
    "padding": "key_padding_mask padding_mask key_mask kv_mask pad_mask kv_padding_mask",
    "causal": "causal is_causal causal_mask use_causal_mask",
    "offset": "offset causal_offset q_offset query_offset past_len past_length",
    "window": "window window_size sliding_window sliding_window_size local_window_size local_window",
    "window_left": "window_left left_window window_size_left left_window_size",
    "window_right": "window_right right_window window_size_right right_window_size",
    "scale": "scale softmax_scale sm_scale scaling qk_scale scale_factor attn_scale",
    "softcap": "softcap soft_cap logit_cap logits_soft_cap logit_softcap attn_logit_softcapping",
    "sinks": "sinks sink s_aux learnable_sink sink_logits attention_sinks attn_sink",
    "key_lengths": "key_lengths key_lens kv_lengths kv_lens kv_len k_lens k_lengths kv_seqlens seqlens_k "
    "seqused_k cache_seqlens key_value_seq_lengths kv_seq_lens context_lens valid_lens lengths seq_lens "
    "seqlens seq_lengths nonpad_kv_seqlen",
    "query_lengths": "query_lengths query_lens q_lengths q_lens seqlens_q seqused_q query_seq_lengths",
    "query_starts": "cu_seqlens_q cu_seq_lens_q cu_seq_q cu_q cu_seqlens",
    "key_starts": "cu_seqlens_k cu_seqlens_kv cu_seq_lens_k cu_seq_k cu_k",
    "longest_query": "max_seqlen_q max_length_q max_q max_seqlen",
    "longest_key": "max_seqlen_k max_seqlen_kv max_length_k max_k",
    "dropout": "dropout dropout_p p dropout_rate dropout_prob attn_dropout attention_dropout p_drop",
    "training": "training train is_training",
    "seed": "seed dropout_seed philox_seed",
    "gqa": "enable_gqa",
    "heads": "num_heads n_heads n_head nheads nhead heads q_num_heads",
    "kv_heads": "num_kv_heads n_kv_heads kv_heads kv_num_heads",
    "width": "d_k dk head_dim d_head",
    "weights": "return_weights need_weights return_attn return_attention output_attentions return_probs "
    "return_attn_weights return_attention_weights",
    "lse": "return_lse return_softmax_lse return_logsumexp return_attn_probs return_residual",
}
SWITCHES = ("causal", "training", "gqa", "weights", "lse")
WRAPPER = """Wrap it in a function that names what it offers, and audit that:

    def attention(q, k, v, mask=None, causal=False, scale=None):
        return {name}(...)  # leave out the options that it does not have

docs/auditing.md lists the names that are understood."""


@dataclass(frozen=True)
class Signature:
    defaults: dict[str, Any]  # for each parameter
    roles: dict[str, str]  # role → parameter
    positional: list[str]  # the parameters up to the last of q, k and v
    fixed: dict[str, Any]
    apis: list[str]

    def default(self, role: str) -> Any:
        return self.defaults[self.roles[role]]

    @property
    def unbound(self) -> list[str]:
        return [name for name in self.defaults if name not in (*self.roles.values(), *self.fixed)]


def resembles(thing: Any) -> bool:
    parameters = parameters_of(thing)
    return not parameters or len(parameters) - len(assign_roles(parameters, OPTIONS)) >= 3


def read_signature(function: Any, like: str | None) -> Signature:
    defaults = parameters_of(function)
    if like and not assign_roles(defaults, OPTIONS) and takes_any_keyword(function):
        defaults = dict(APIS[like].parameters)
    defaults = defaults or dict.fromkeys("qkv", REQUIRED)
    apis = [like] if like else apis_like(defaults)
    fixed = {name: value for api in apis for name, value in APIS[api].fixed.items() if name in defaults}
    roles = assign_roles({name: default for name, default in defaults.items() if name not in fixed}, OPTIONS)
    # `scale=True` or `mask=False` is a switch, whatever its name.
    roles = {r: name for r, name in roles.items() if r in SWITCHES or not isinstance(defaults[name], bool)}
    if "causal" in roles and "mask" in roles["causal"] and not isinstance(defaults[roles["causal"]], bool):
        roles.setdefault("mask", roles.pop("causal"))  # a tensor, not a switch
    rest = [name for name in defaults if name not in roles.values()]
    # transformers' functions take their layer first. An optional `module`, such as flax's, is another thing.
    if (
        (module := roles.get("module"))
        and defaults[module] is not REQUIRED
        and module != next(iter(defaults))
    ):
        del roles["module"]
    named = assign_roles(dict.fromkeys(rest), TENSORS)
    roles |= named if len(named) == 3 else dict(zip(TENSORS, rest, strict=False))
    unknown = [name for name in rest if name not in roles.values() and defaults[name] is REQUIRED]
    if unknown or "v" not in roles:
        problem = f"what to pass for {', '.join(unknown)}" if unknown else "where q, k and v go"
        name = getattr(function, "__name__", "your_function")
        raise AuditError(f"Cannot tell {problem}. {WRAPPER.format(name=name)}")
    order = list(defaults)
    by_position = [*(roles[tensor] for tensor in TENSORS), *positional_only(function)]
    positional = order[: 1 + max(map(order.index, by_position))]
    return Signature(defaults, roles, [n for n in positional if n not in keyword_only(function)], fixed, apis)
