"""Which of a subject's parameters plays which role."""

from dataclasses import dataclass
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.reasons import by_declaration
from attnspec.core.subject import Subject
from attnspec.infer.roles import assign_users_roles, roles_by_name
from attnspec.infer.signatures import (
    REQUIRED,
    keyword_only,
    parameters_of,
    positional_only,
    takes_any_keyword,
)
from attnspec.infer.vocabulary import names
from attnspec.kinds.attention.apis import APIS, apis_like

TENSORS = {role: names(role) for role in "qkv"}
OPTIONS = {
    role: names(role)
    for role in (
        *("module", "mask", "bias", "padding", "causal", "offset", "window", "window_left", "window_right"),
        *("scale", "softcap", "sinks", "key_lengths", "query_lengths", "query_starts", "key_starts"),
        *("longest_query", "longest_key", "dropout", "training", "seed", "gqa", "heads", "kv_heads"),
        *("weights", "lse"),
    )
} | {"causal": names("causal", "causal_mask"), "width": names("head_width")}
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
    return not parameters or len(parameters) - len(roles_by_name(parameters, OPTIONS)) >= 3


def read_signature(function: Any, subject: Subject) -> Signature:
    defaults, like = parameters_of(function), subject.options.like
    if like and not roles_by_name(defaults, OPTIONS) and takes_any_keyword(function):
        defaults = dict(APIS[like].parameters)
    defaults = defaults or dict.fromkeys("qkv", REQUIRED)
    apis = [like] if like else apis_like(defaults)
    fixed = {name: value for api in apis for name, value in APIS[api].fixed.items() if name in defaults}
    assign_users_roles(subject, defaults, [*TENSORS, *OPTIONS])
    free = [name for name in defaults if not subject.roles.is_the_users(name)]
    roles = roles_by_name([name for name in free if name not in fixed], OPTIONS)
    # `scale=True` or `mask=False` is a switch, whatever its name.
    roles = {r: name for r, name in roles.items() if r in SWITCHES or not isinstance(defaults[name], bool)}
    if "causal" in roles and "mask" in roles["causal"] and not isinstance(defaults[roles["causal"]], bool):
        roles.setdefault("mask", roles.pop("causal"))  # a tensor, not a switch
    rest = [name for name in free if name not in roles.values()]
    # transformers' functions take their layer first. An optional `module`, such as flax's, is another thing.
    if (
        (module := roles.get("module"))
        and defaults[module] is not REQUIRED
        and module != next(iter(defaults))
    ):
        del roles["module"]
    named = roles_by_name(dict.fromkeys(rest), TENSORS)
    open_roles = [role for role in TENSORS if role not in subject.roles]
    roles |= named if len(named) == 3 else dict(zip(open_roles, rest, strict=False))
    for role, name in roles.items():
        if role not in subject.roles:
            subject.roles.assign(role, name, by_declaration("its name"))
    roles = subject.roles
    unknown = [name for name in rest if name not in roles.values() and defaults[name] is REQUIRED]
    if unknown or "v" not in roles:
        problem = f"what to pass for {', '.join(unknown)}" if unknown else "where q, k and v go"
        name = getattr(function, "__name__", "your_function")
        raise AuditError(f"Cannot tell {problem}. {WRAPPER.format(name=name)}")
    order = list(defaults)
    by_position = [*(roles[tensor] for tensor in TENSORS), *positional_only(function)]
    positional = order[: 1 + max(map(order.index, by_position))]
    return Signature(defaults, roles, [n for n in positional if n not in keyword_only(function)], fixed, apis)
