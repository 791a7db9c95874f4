"""Numbers the labels of a classifier."""

from collections.abc import Iterable, Mapping, Sequence

from ruda_compile.errors import UsageError


def choose_classes(labels: Iterable[str], own: Sequence[str]) -> list[str]:
    """The model's `own` classes if every label is one's name or number; else the labels, in order."""
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(label.casefold(), label)
    if len(own) > 1 and spellings.keys() <= _numbers(own).keys():
        return list(own)
    if len(spellings) < 2:
        raise UsageError(f"Every text has the label {min(spellings)!r}. Give texts of two classes or more.")
    if all(label.removeprefix("-").isdecimal() for label in spellings):
        return sorted(spellings, key=float)
    return [spellings[key] for key in sorted(spellings)]


def number_labels(places: Mapping[str, str], classes: Sequence[str]) -> dict[str, int]:
    """`places` says where each label first stands."""
    numbers = _numbers(classes)
    for label, place in places.items():
        if label.casefold() not in numbers:
            raise UsageError(
                f"{place}: the label {label!r:.60} is none of the model's classes "
                f"({', '.join(classes):.200}). Use the labels of --data."
            )
    return {label: numbers[label.casefold()] for label in places}


def _numbers(classes: Sequence[str]) -> dict[str, int]:
    by_name = {name.casefold(): number for number, name in enumerate(classes)}
    # Among the classes 1 to 5, the label 0 is a mistake, and not the first of them.
    if any(name.removeprefix("-").isdecimal() for name in classes):
        return by_name
    return {str(number): number for number in range(len(classes))} | by_name
