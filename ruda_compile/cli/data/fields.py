"""Tells the kind of a record from the names of its fields."""

import argparse
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ruda_compile.errors import UsageError

Form = tuple[str, ...]
CHAT: Form = ("messages",)
COMPLETION: Form = ("prompt", "completion")
PAIR: Form = ("source", "target")
LABELLED: Form = ("text", "label")
TEXT: Form = ("text",)
PREFERENCE: Form = ("chosen", "rejected")
# The first that fits counts: data sets often keep a `text` beside the fields that it was made from.
_FORMS = (CHAT, COMPLETION, PAIR, LABELLED, TEXT)
_OPTIONAL = {"text_pair", "system", "tools", "images"}
ROLES = (*CHAT, *COMPLETION, *PAIR, *LABELLED, *PREFERENCE, "text_pair", "system", "tools", "images")
_OTHER_NAMES = {
    **dict.fromkeys(("conversations", "conversation"), "messages"),
    "response": "completion",
    "labels": "label",
    "system_prompt": "system",
    "image": "images",
    "functions": "tools",
    "chat_template_kwargs": "chat_template_kwargs",
}


def field_option(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if role not in ROLES or not name.strip():
        raise argparse.ArgumentTypeError(f"needs ROLE=NAME with a role of {', '.join(ROLES)}, not {text!r}")
    return role, name


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("-", " ").split())


@dataclass(frozen=True)
class Fields:
    """`chosen` holds the user's pairs of a role and a field. Several fields of one role are joined.

    The `ignored` fields are left out. Unless `strict`, so is any other part of a record that finds no use.
    With `preferences`, records are pairs of answers, whatever other fields they have.
    """

    chosen: Sequence[Sequence[str]] = ()
    ignored: Sequence[str] = ()
    strict: bool = True
    preferences: bool = False

    def knows(self, name: str) -> bool:
        return bool(self._usual_role(name)) or any(plain(name) == plain(own) for _, own in self.chosen)

    def names_of(self, role: str, names: Iterable[str]) -> list[str]:
        """The plain names of the fields that play `role` in a record with these names."""
        if chosen := [plain(name) for own, name in self.chosen if own == role]:
            return chosen
        taken = {plain(name) for _, name in self.chosen} | set(map(plain, self.ignored))
        found = {plain(name) for name in names if self._usual_role(name) == role} - taken
        return [role] if role in found else sorted(found)

    def form_of(self, names: Sequence[str]) -> Form | None:
        present = set(map(plain, names))
        wanted = {role for role, _ in self.chosen} - _OPTIONAL

        def has(role: str) -> bool:
            own = self.names_of(role, names)
            return bool(own) and present.issuperset(own)

        if self.preferences:
            return PREFERENCE if wanted <= {"prompt", *PREFERENCE} and all(map(has, PREFERENCE)) else None
        return next((form for form in _FORMS if wanted <= {*form} and all(map(has, form))), None)

    def required_form(self, names: Sequence[str], place: str) -> Form:
        if form := self.form_of(names):
            if form == PAIR and self.strict and not self.chosen and self.names_of("text", names):
                # `source` is also where a text came from, and `target` its class.
                raise UsageError(
                    f"{place}: both `text`, and `source` with `target`, could be what to learn. Choose with "
                    "--field text=text, or with --field source=source --field target=target."
                )
            return form
        for _, name in self.chosen:
            if plain(name) not in map(plain, names):
                raise missing(name, names, place)
        if self.preferences:
            raise UsageError(
                f"{place}: --task dpo needs the fields `chosen` and `rejected`, and may have `prompt` (its "
                f"fields: {_listed(names)}). Name others as in --field chosen=better --field rejected=worse."
            )
        if all(self.names_of(role, names) for role in PREFERENCE):
            raise UsageError(
                f"{place}: `chosen` and `rejected` are a preference. Add --task dpo, or learn one of them "
                "with --field completion=chosen --ignore-field rejected."
            )
        raise UsageError(
            f"{place}: no field 'text' (its fields: {_listed(names)}). A record needs `text`, `text` and "
            "`label`, `prompt` and `completion`, `source` and `target`, or `messages`. Name others as in "
            "--field prompt=question --field completion=answer."
        )

    @staticmethod
    def _usual_role(name: str) -> str | None:
        name = plain(name)
        return name if name in ROLES else _OTHER_NAMES.get(name)


def missing(name: str, names: Sequence[str], place: str) -> UsageError:
    return UsageError(f"{place}: no field {name!r} (its fields: {_listed(names)}). Every record needs it.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:20]) or "none"
