"""Gives parameters their roles: first as the user said, then by their names."""

from collections.abc import Collection, Iterable, Mapping

from attnspec.core.options import require_one_of
from attnspec.core.reasons import by_declaration, by_user
from attnspec.core.subject import Subject

Vocabulary = Mapping[str, Collection[str]]  # role → the names that it goes by
NO_ROLE = "default"  # `--set role.NAME=default` leaves a parameter alone


def roles_by_name(parameters: Iterable[str], vocabulary: Vocabulary) -> dict[str, str]:
    """For each role, the first parameter that goes by one of its names."""
    roles: dict[str, str] = {}
    parameters = list(parameters)
    for role, known in vocabulary.items():
        for name in parameters:
            if name.lower() in known and name not in roles.values():
                roles.setdefault(role, name)
    return roles


def assign_users_roles(subject: Subject, parameters: Collection[str], roles: Collection[str]) -> None:
    """A pinned contract may name a parameter that has since gone, which `contract.kept` reports."""
    for parameter, role in subject.options.each("role").items():
        if parameter not in parameters and "takes" in subject.options.settings:
            continue
        require_one_of("parameter", parameter, parameters)
        require_one_of(f"role for {parameter}:", role, [*roles, NO_ROLE])
        subject.roles.because[parameter] = by_user("--set")
        if role != NO_ROLE:
            subject.roles[role] = parameter


def assign_named_roles(subject: Subject, parameters: Iterable[str], vocabulary: Vocabulary) -> None:
    """Only roles and parameters that are still free."""
    roles = subject.roles
    free = [name for name in parameters if name not in roles.values() and not roles.is_the_users(name)]
    still_open = {role: known for role, known in vocabulary.items() if role not in roles}
    for role, name in roles_by_name(free, still_open).items():
        roles.assign(role, name, by_declaration("its name"))
