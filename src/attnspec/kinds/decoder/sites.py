"""Finds the attention inside a language model, or else what it says that it has instead."""

from attnspec.core.reasons import Reason, absent, by_declaration, by_fit
from attnspec.infer.architecture import other_architecture
from attnspec.infer.attempt import attempt
from attnspec.infer.declarations import declarations, name_of
from attnspec.inside.modules import ON_CUDNN
from attnspec.inside.sites.inspection import Inspection, folded
from attnspec.inside.sites.summary import layers_of
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.exercise import context_of
from attnspec.kinds.decoder.subject import Decode

LONGEST_RECORDED = 260  # tokens


def find_sites(model: Decode, case: DecoderCase) -> None:
    conventions, limits = model.conventions, model.limits
    if model.is_like_transformers() and any(declarations(model.module, ["num_key_value_heads"])):
        conventions.pin(
            "grouping", "blocks", by_declaration("its num_key_value_heads, as transformers reads it")
        )
    looks = limits.allow("sites") and conventions["architecture"] != "other"
    inspection = attempt(lambda: model.inspect(case), case).value if looks else None
    if inspection and not inspection.sites and (said := other_mixing(model, inspection)):
        conventions.pin("architecture", "other", said)
    if conventions["architecture"] == "other":
        limits.refuse("sites", because=conventions.pinned_by["architecture"])
    if limit := model.limit_on("sites"):
        model.caveats.append(f"judged by the laws alone, not by the formula ({limit.because.text})")
    elif inspection:
        model.found_layers = layers_of(inspection)
        model.caveats += inspection.caveats()
    if reason := beyond_refusal(model, case, inspection):
        limits.refuse("beyond", because=reason)


def other_mixing(model: Decode, inspection: Inspection) -> Reason | None:
    if said := other_architecture(model.module):
        return said
    if inspection.unseen():
        return None
    if inspection.others:
        return by_declaration(f"its parts {folded(inspection.others)}")
    parts = ((path, part) for path, part in model.module.named_modules() if isinstance(part, ON_CUDNN))
    return next((by_declaration(f"its part {path}, a {name_of(part)}") for path, part in parts), None)


def beyond_refusal(model: Decode, case: DecoderCase, inspection: Inspection | None) -> Reason | None:
    """Only a scheme that follows the length promises anything past the context."""
    context = context_of(model.module)
    if not (inspection and context and inspection.turns_otherwise_at(2 * context)):
        return absent("its rotary frequencies do not depend on the length")
    if not model.limits.allow("positions") and 2 * context > LONGEST_RECORDED:
        return by_fit("it takes no positions, and its context is too long to pass")
    far = case.but(beyond=True, batch=1)
    return attempt(lambda: model.inspect(far), far).refusal
