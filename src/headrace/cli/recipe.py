"""Steps with named arguments: from a TOML recipe, or one at a time from `--step`."""

import ast
import difflib
import inspect
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.errors import InputError, UsageError
from headrace.storage.documents import INTEGER, NUMBER, Format, Misfit, check_depth, checked
from headrace.units import format_size

if TYPE_CHECKING:
    from headrace.api.recording import Recording

STEPS = (
    *("bandpass", "highpass", "lowpass", "notch", "phase_shift", "reference", "interpolate_bad_channels", "destripe"),
    *("whiten", "decimate", "blank_saturation", "with_probe", "select", "slice", "astype"),
)
FORMAT = Format("headrace-recipe", 1, way_out="Leave the version out.")
LARGEST = 1_000_000  # Bytes.
_TABLES = {
    "input": {"stream": str, "segment": (INTEGER, str), "rate": NUMBER, "channels": INTEGER, "dtype": str, "gaps": str},
    "run": {
        "memory": (NUMBER, str),
        "cpus": INTEGER,
        "format": str,
        "codec": str,
        "zarr_format": INTEGER,
        "durable": bool,
        "progress": bool,
    },
}


class Call(NamedTuple):
    name: str
    arguments: Sequence[Any] = ()
    named: Mapping[str, Any] = {}
    where: str = ""  # For messages.

    def apply(self, recording: "Recording", whole: "Recording | None" = None) -> "Recording":
        """Return the recording after this step. If it is one shank of `whole`, the arguments speak of `whole`."""
        method = getattr(recording, self.name)
        try:
            signature = inspect.signature(method)
            _check_known(self.named, signature.parameters, f"{self.name} has no", "argument")
            try:
                named = signature.bind(*self.arguments, **self.named).arguments
            except TypeError as error:
                raise UsageError(f"{self.name} takes {', '.join(signature.parameters)}: {error}.") from None
            for name in named.keys() & {"indices", "bad"}:
                named[name] = _channels(named[name], (whole or recording).channel_ids)
            if whole:
                named = {name: _for_part(name, value, recording, whole) for name, value in named.items()}
            try:
                after: Recording = method(**named)
            except OverflowError:
                raise UsageError(f"A number that is given to {self.name} is too large. Check its digits.") from None
        except UsageError as error:
            raise (UsageError(f"{self.where}: {error}") if self.where else error) from None
        return after


def _for_part(name: str, value: Any, part: "Recording", whole: "Recording") -> Any:
    """Return an argument for one shank. One that names channels, or has a value for each, keeps those of `part`."""
    from headrace.recordings.steps.bad_channels import named_bad_channels

    own = set(part.channel_ids)
    if name == "indices":
        return [each for each in whole.select(value).channel_ids if each in own]
    if name == "bad" and value is not None:
        found = named_bad_channels(whole._metadata, value)
        return {each: label for each, label in found.items() if each in own}
    if name in ("shifts", "by") and isinstance(value, (list, tuple)):
        if len(value) != whole.channels:
            raise UsageError(f"{name} must have a value for each of the {whole.channels} channels, of all shanks.")
        return [each for channel, each in zip(whole.channel_ids, value, strict=True) if channel in own]
    return value


class Recipe(NamedTuple):
    calls: list[Call]
    options: dict[str, Any]  # Named as on the command line.


def read_recipe(path: Path) -> Recipe:
    try:
        with path.open("rb") as file:  # It may be a pipe.
            if len(content := file.read(LARGEST + 1)) > LARGEST:
                raise UsageError(f"{path} holds more than {format_size(LARGEST)}, and so is no recipe. Check the path.")
        check_depth(document := tomllib.loads(content.decode("utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in UTF-8, as TOML must be. Save it again in that encoding.") from None
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    FORMAT.opened({"version": 1, **document, "format": FORMAT.name}, path)
    _check_known(document, ("version", "steps", *_TABLES), f"{path} has the unknown", "key")
    options: dict[str, Any] = {}
    for name, known in _TABLES.items():
        if not isinstance(table := document.get(name, {}), dict):
            raise UsageError(f"In {path}, {name} must be a table: [{name}], and then its keys.")
        _check_known(table, known, f"[{name}] in {path} has the unknown", "key")
        try:
            options |= checked(table, {f"{key}?": shape for key, shape in known.items()})
        except Misfit as misfit:
            raise UsageError(f"In [{name}] of {path}, {misfit}. Mend it, or leave it out.") from None
    steps = document.get("steps", [])
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise UsageError(f'In {path}, each step starts with [[steps]], and then a line such as step = "whiten".')
    if not steps and not options:
        raise UsageError(f'{path} is empty. Each step starts with [[steps]], and then a line such as step = "whiten".')
    return Recipe([_call(step, path, f"Step {number} of {path}") for number, step in enumerate(steps, 1)], options)


def _call(table: dict[str, Any], path: Path, where: str) -> Call:
    if not isinstance(name := table.pop("step", None), str):
        has = f" It has only {', '.join(table)}." * bool(table)
        raise UsageError(f'{where} needs a line such as step = "whiten".{has}')
    _check_step(name, f"{where}: there is no")
    if isinstance(table.get("probe"), str):
        table["probe"] = path.parent / os.path.expanduser(table["probe"])
    return Call(name, (), table, where)


def parse_call(text: str) -> Call:
    """Return the call in text such as `whiten(radius=100)`. Its arguments are literals, and nothing is run."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(id=name):
                call = Call(name)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords):
                named = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                call = Call(name, [ast.literal_eval(each) for each in arguments], named)
            case _:
                raise ValueError
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise UsageError(
            f"--step {text[:200]!r} is not a step with plain values. Write it as in Python, with words in quotes: "
            "--step \"reference('median', radius=100)\"."
        ) from None
    _check_step(call.name, "There is no")
    return call


def _channels(given: Any, ids: Sequence[str]) -> Any:
    """Return the channels in text such as `0:96,100`. Its numbers are indices, even where the ids are numbers."""
    if not isinstance(given, str):
        return given
    indices: list[int] = []
    for part in map(str.strip, given.split(",")):
        if re.fullmatch(r"[0-9]{1,5}", part):
            indices.append(int(part))
        elif ends := re.fullmatch(r"([0-9]{0,5})\s*:\s*([0-9]{0,5})", part):
            if not (chosen := range(int(ends[1] or 0), int(ends[2] or len(ids)))):
                raise UsageError(f"The range {part} holds no channel. As in Python, a range leaves out its end.")
            indices += chosen
        elif part in ids:
            indices.append(ids.index(part))
        else:
            raise UsageError(f"{part!r} is not a channel or a range such as 0:96.")
    return indices


def _check_step(name: str, opening: str) -> None:
    if name not in STEPS:
        from headrace.recordings.steps.base import registered_steps

        _check_known([name], [*STEPS, *registered_steps()], opening, "step")


def _check_known(given: Collection[str], known: Collection[str], opening: str, kind: str) -> None:
    for name in given:
        if name not in known:
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, list(known), 1))
            raise UsageError(f"{opening} {kind} {name!r}.{guess} The {kind}s are {', '.join(known)}.")
