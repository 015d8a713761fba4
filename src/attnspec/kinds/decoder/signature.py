"""What names say about how to call a model and read its result. They say nothing of whether it is right."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.errors import Misshapen

TOKENS = ("tokens", "input_ids", "idx", "ids", "token_ids")
ROLES = {
    "targets": "targets target labels y target_ids",
    "real": "attention_mask key_padding_mask src_key_padding_mask tgt_key_padding_mask padding_mask pad_mask "
    "attn_mask mask token_mask input_mask keep keep_mask valid valid_mask real is_pad padding",
    "positions": "position_ids positions pos_ids input_pos pos",
    "documents": "document_ids doc_ids doc_id documents docs segment_ids segments seq_ids sequence_ids "
    "sequence_id",
    "cache": "cache past_key_values past_key_value kv_cache caches kv_caches past past_kv past_kvs kv kvs "
    "cache_params layer_past past_states state states",
    "use_cache": "use_cache return_cache use_kv_cache return_kv return_state incremental",
    "start": "start_pos start offset past_length past_len pos_offset position_offset cache_pos cache_len",
}
PAD_IDS = "pad_token_id pad_id pad_idx pad_index pad_token padding_idx pad ignore_index"
CONTEXTS = "max_position_embeddings original_max_position_embeddings n_positions max_seq_len context_length"


def declared(module: nn.Module, names: str) -> Iterator[Any]:
    """The numbers that the model, its parts or their configs hold under these names."""
    for part in module.modules():
        for holder in (part, *(vars(part).get(name) for name in ("config", "cfg", "args", "params"))):
            attributes = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
            yield from (attributes[n] for n in names.split() if type(attributes.get(n)) in (int, float))


@dataclass(frozen=True)
class Result:
    """Whatever a model returned: a tensor, a tuple in any order, a mapping or a record."""

    returned: Any

    def parts(self, *names: str) -> list[Any]:
        """Its parts, with those that go by `names` first."""
        named = self.returned._asdict() if hasattr(self.returned, "_asdict") else self.returned
        if isinstance(named, Tensor):
            return [named]
        if isinstance(named, tuple | list):
            return list(named)
        named = named if isinstance(named, Mapping) else getattr(named, "__dict__", {})
        return [named[name] for name in sorted(named, key=lambda name: name not in names)]

    def logits(self, batch: int, length: int, *, or_last: bool = False) -> Tensor:
        tensors = [part for part in self.parts("logits") if isinstance(part, Tensor)]
        for shape in [(batch, length), *([(batch, 1), (batch,)] if or_last else [(batch * length,)])]:
            for tensor in tensors:
                if tensor.shape[:-1] == shape:
                    return tensor.reshape(batch, -1, tensor.shape[-1])
        raise Misshapen(f"it returned no logits of shape [{batch}, {length}, V]")

    def loss(self) -> Tensor | None:
        scalars = (part for part in self.parts("loss") if isinstance(part, Tensor) and part.numel() == 1)
        return next((scalar.reshape(()) for scalar in scalars), None)

    def cache(self) -> Any:
        """The last part that is neither the logits nor a loss, unless one is named as a cache."""
        names = ROLES["cache"].split()
        for name in names if not isinstance(self.returned, Tensor) else ():
            is_mapping = isinstance(self.returned, Mapping)
            found = self.returned.get(name) if is_mapping else getattr(self.returned, name, None)
            if found is not None:
                return found
        parts = [p for p in self.parts() if p is not None and not (isinstance(p, Tensor) and p.ndim == 0)]
        return parts[-1] if len(parts) > 1 else None


def holds_tensors(cache: Any) -> bool:
    return bool(tensors_in(getattr(cache, "__dict__", cache)))
