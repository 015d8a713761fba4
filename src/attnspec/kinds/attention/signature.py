"""Which of a subject's parameters plays which role."""

from dataclasses import dataclass
from typing import Any

from attnspec.core.choices import Roles
from attnspec.core.errors import AuditError
from attnspec.core.reasons import Reason, absent, by_declaration, by_fit
from attnspec.core.subject import Subject
from attnspec.infer.declarations import name_of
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
from attnspec.kinds.attention.options import ROLES, named

TENSORS = named("q", "k", "v")
# What a subject may ask to be told about a call. These are no options, since they change no answer.
FACTS = named("module", "longest_query", "longest_key", "seed", "heads") | {"width": names("head_width")}
VOCABULARY = ROLES | FACTS
SWITCHES = ("causal", "training", "gqa", "weights", "lse")
WRAPPER = """Wrap it in a function that names what it offers, and audit that:

    def attention(q, k, v, mask=None, causal=False, scale=None):
        return {name}(...)  # leave out the options that it does not have"""


@dataclass(frozen=True)
class Signature:
    defaults: dict[str, Any]  # for each parameter
    roles: Roles
    positional: list[str]  # the parameters up to the last of q, k and v
    apis: list[str]
    readable: bool
    open_ended: bool  # it takes keywords that it does not name

    def default(self, role: str) -> Any:
        return self.defaults[self.roles[role]]

    @property
    def unbound(self) -> list[str]:
        return [name for name in self.defaults if name not in self.roles.values()]

    @property
    def absence(self) -> Reason:
        """Why an option that has no parameter is not tried."""
        if not self.readable:
            return absent("its signature could not be read")
        return absent("no named parameter takes it" if self.open_ended else "no such parameter")


def has_three_tensors(thing: Any) -> bool:
    parameters = parameters_of(thing)
    return not parameters or len(parameters) - len(roles_by_name(parameters, VOCABULARY)) >= 3


def options_by_name(free: list[str], defaults: dict[str, Any]) -> dict[str, str]:
    roles = roles_by_name(free, VOCABULARY)
    # `scale=True` or `mask=False` is a switch, whatever its name.
    roles = {r: name for r, name in roles.items() if r in SWITCHES or not isinstance(defaults[name], bool)}
    if roles.get("causal") in names("causal_mask") and not isinstance(defaults[roles["causal"]], bool):
        roles.setdefault("mask", roles.pop("causal"))  # a tensor, not a switch
    # transformers' functions take their layer first. An optional `module`, such as flax's, is another thing.
    module = roles.get("module")
    if module and defaults[module] is not REQUIRED and module != next(iter(defaults)):
        del roles["module"]
    return roles


def assign_roles(subject: Subject, defaults: dict[str, Any]) -> None:
    roles = subject.roles
    assign_users_roles(subject, defaults, [*TENSORS, *VOCABULARY])
    free = [name for name in defaults if not roles.is_the_users(name)]
    options = options_by_name(free, defaults)
    rest = [name for name in free if name not in options.values()]
    tensors, open_roles = roles_by_name(rest, TENSORS), [role for role in TENSORS if role not in roles]
    if not tensors.keys() >= set(open_roles):
        for role, name in zip(open_roles, rest, strict=False):
            roles.assign(role, name, by_fit("its place"))
    for role, name in (tensors | options).items():
        if role not in roles:
            roles.assign(role, name, by_declaration("its name"))
    if "window_left" in roles and not {"window_right", "window"} & roles.keys():
        roles["window"] = roles.pop("window_left")  # one number, whose reach ahead is a convention


def read_signature(function: Any, subject: Subject) -> Signature:
    defaults, like = parameters_of(function), subject.options.like
    if like and not roles_by_name(defaults, VOCABULARY) and takes_any_keyword(function):
        defaults = dict(APIS[like].parameters)
    readable, defaults = bool(defaults), defaults or dict.fromkeys("qkv", REQUIRED)
    assign_roles(subject, defaults)
    roles = subject.roles
    if not roles.keys() >= TENSORS.keys():
        raise AuditError(f"Cannot tell where q, k and v go. {WRAPPER.format(name=name_of(function))}")
    if unknown := [n for n, default in defaults.items() if default is REQUIRED and n not in roles.because]:
        raise AuditError(
            f"Cannot tell what to pass for {', '.join(unknown)}. Say so with --set role.{unknown[0]}=ROLE, "
            f"where ROLE is one of {', '.join(VOCABULARY)}, or default to pass None."
        )
    order = list(defaults)
    by_position = [*(roles[tensor] for tensor in TENSORS), *positional_only(function)]
    leading = order[: 1 + max(map(order.index, by_position))]
    return Signature(
        defaults,
        roles,
        positional=[name for name in leading if name not in keyword_only(function)],
        apis=[like] if like else apis_like(defaults),
        readable=readable,
        open_ended=takes_any_keyword(function),
    )
