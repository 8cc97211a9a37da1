"""Choosing the conditions for a data set, by their names and by the names of groups."""

from collections.abc import Sequence

from deepwitness.conditions import CONDITIONS
from deepwitness.conditions.chosen import Conditions
from deepwitness.conditions.condition import UnsuitedError
from deepwitness.conditions.input_form import (
    PICTURES,
    SERIES,
    TABLES,
    InputForm,
    has_eight_bits,
)
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.data.dataset import Dataset

DEFAULT, ALL = "default", "all"
SMALL_SIDE = 64
GROUPS = {
    "imagenet-c": (
        *("gaussian_noise", "shot_noise", "impulse_noise"),
        *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
        *("snow", "frost", "fog", "brightness"),
        *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
    ),
    "imagenet-c-extra": ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
    "camera": (
        *("overexposure", "underexposure", "sensor_noise"),
        *("defocus", "compression", "dead_pixels"),
    ),
    "geometry": ("rotation", "translation", "scale", "shear"),
}
"""Beside these, `all` is everything that suits the data, and `default` that without the extras."""


def choose_conditions(
    names: Sequence[str], data: Dataset, random_seed: int = 0, bgr: bool = False
) -> tuple[Conditions, list[str]]:
    """Return the named conditions for this data, or the default ones, and notes on them.

    A condition that is named, alone or by its group, is refused if it does not suit the data.
    """
    entries = check_names(names) or [DEFAULT]
    form, chosen, notes = InputForm.of(data, bgr), list[str](), list[str]()
    for entry in entries:
        if entry in (DEFAULT, ALL):
            suited, left_out = _suited(form, with_extras=entry == ALL)
            chosen, notes = chosen + suited, notes + left_out
        else:
            chosen += GROUPS.get(entry, [entry])
    if not chosen:
        raise InputError(
            f"no condition suits {data.name}.\nConditions change pictures of up to 4 channels, "
            "tables and series with features that are not frozen, audio and texts."
        )
    for name in chosen:
        if objection := _objection(name, form):
            others = ", ".join(_suited(form, with_extras=True)[0]) or "none"
            remedy = "" if "\n" in objection else f"\nThe conditions for this data are: {others}."
            raise InputError(f"the condition {name} {objection}{remedy}")
    conditions = Conditions(tuple(dict.fromkeys(chosen)), form, random_seed)
    return conditions, list(dict.fromkeys(notes)) + _notes(conditions, data)


def check_names(names: Sequence[str]) -> list[str]:
    """Return names as they are registered, whatever their case and hyphens, or refuse one."""
    known = {_plain(name): name for name in [*CONDITIONS.names(), *GROUPS, DEFAULT, ALL]}
    for name in names:
        if _plain(name) not in known:
            raise unknown_name("condition", name, list(known.values()))
    return [known[_plain(name)] for name in names]


def _plain(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _objection(name: str, form: InputForm) -> str | None:
    """Return why a condition does not suit these inputs, or None if it does."""
    try:
        CONDITIONS.choose(name).build(form).check_installed()
    except UnsuitedError as error:
        return str(error)
    return None


def _suited(form: InputForm, with_extras: bool) -> tuple[list[str], list[str]]:
    """Return the conditions that suit the inputs, and warnings on the groups that are left out."""
    grouped = [name for group in GROUPS.values() for name in group]
    skipped = () if with_extras else GROUPS["imagenet-c-extra"]
    names = [name for name in dict.fromkeys(grouped + CONDITIONS.names()) if name not in skipped]
    warnings = [
        f"Warning: the group {group} is left out, since each of its conditions "
        + objection.replace("\n", " ")
        for group in ("imagenet-c", "camera")
        if form.kind == PICTURES and (objection := _objection(GROUPS[group][0], form))
    ]
    return [name for name in names if not _objection(name, form)], warnings


def _notes(conditions: Conditions, data: Dataset) -> list[str]:
    form, names, notes = conditions.form, set(conditions.names), []
    if "missing_values" in names and form.kind == TABLES:
        notes.append(
            "A missing value reaches the model as missing in the columns that lack values in the "
            "data too. Elsewhere it becomes the column's median or most frequent category."
        )
    if "missing_values" in names and form.kind == SERIES:
        notes.append("A missing reading reaches the model as the last one that arrived.")
    if form.black_and_white is None or names <= {*GROUPS["geometry"]}:
        return notes
    black, white = form.black_and_white
    if data.raw.dtype != "uint8":
        notes.append(f"The conditions take {black:g} as black and {white:g} as white.")
    side = max(form.layout.height, form.layout.width)
    if names & {*GROUPS["imagenet-c"]} and side < SMALL_SIDE:
        notes.append(
            f"ImageNet-C's strengths are meant for 224 pixels. On {side} they are harsher than "
            "those of CIFAR-10-C or MNIST-C, so the figures do not compare with theirs."
        )
    rounds = names & {*GROUPS["imagenet-c"], *GROUPS["imagenet-c-extra"], "compression"}
    if rounds and not has_eight_bits(data, black, white):
        notes.append("ImageNet-C's corruptions and compression round the pictures to 8 bits.")
    if form.layout.channels == 4:
        notes.append("Only geometric conditions change the pictures' fourth channel.")
    return notes
