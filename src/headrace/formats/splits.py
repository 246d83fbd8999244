"""Tells which split each file of a data set belongs to, by the conventions of Hugging Face's `datasets`.

The first of these that applies decides: the list in the data set's card, the names that `datasets` gives to shards,
the names of folders, and the names of files.
"""

import functools
import glob
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from headrace.errors import InputError, UsageError
from headrace.storage.documents import Misfit, read_json, read_text
from headrace.units import count

ALL, UNNAMED = "all", ""
_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {word: split for split, words in _KEYWORDS.items() for word in words}
_KEYWORD = re.compile(rf"(?<![^-._ 0-9=])({'|'.join(_SPLIT_OF)})(?![^-._ 0-9])", re.IGNORECASE)
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\..*")
_CARD = re.compile(r"\s*---\s*\n(.*?)\n---\s*(?:\n|\Z)", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

T = TypeVar("T")
Splits = dict[str, list[Path]]
CardRule = Callable[[Mapping[Path, Sequence[str]]], Splits | None]


def named_splits(files: Mapping[Path, Sequence[str]]) -> Splits:
    """Return the splits of files, each of which comes with its path's parts below the data set's folder."""
    splits: Splits = {}
    shards = {path: found[1] for path, parts in files.items() if (found := _SHARD.fullmatch(parts[-1]))}
    # Any name may stand for a split there. Elsewhere it is as likely to be a corpus's, unless others are splits.
    if not any(files[path][:-1] == ("data",) or name in _SPLIT_OF for path, name in shards.items()):
        shards = {}
    for path, parts in files.items():
        in_folders = {split for folder in parts[:-1] for split in keywords_in(folder)}
        names = [shards[path]] if path in shards and not in_folders else in_folders or keywords_in(parts[-1])
        for name in sorted(names) or [UNNAMED]:
            splits.setdefault(name, []).append(path)
    return splits


def keywords_in(name: str) -> set[str]:
    """Return the usual splits that a file's or a folder's name speaks of."""
    return {_SPLIT_OF[word.lower()] for word in _KEYWORD.findall(name)}


def is_keyword(name: str) -> bool:
    """Return whether a name is that of a usual split, and nothing more."""
    return name.lower() in _SPLIT_OF


def cached_splits(folder: Path, files: Sequence[Path]) -> Splits | None:
    """Return the splits in a cache folder of `datasets`, whose files are named NAME-SPLIT.arrow."""
    parents = dict.fromkeys(path.parent for path in files if path.suffix == ".arrow")
    builds = [each for each in parents if (each / "dataset_info.json").exists() and not (each / "state.json").exists()]
    if len(builds) > 1:
        raise InputError(
            f"{folder} holds {len(builds):,} data sets, or builds of one, that `datasets` has cached, such as "
            f"{builds[0]} and {builds[1]}. Name the folder of one."
        )
    info = read_json((builds or [folder])[0] / "dataset_info.json", {"splits": {str: object}}) or {"splits": ()}
    endings = {name: re.compile(rf".*-{re.escape(name)}(-\d+-of-\d+)?\.(arrow|parquet)") for name in info["splits"]}
    splits = {name: [path for path in files if ending.fullmatch(path.name)] for name, ending in endings.items()}
    return splits if sum(map(len, splits.values())) == len(files) else None


def card_splits(folder: Path, files: Mapping[Path, Sequence[str]], config: str | None) -> Splits | None:
    """Return the splits that the folder's README.md lists for one of its configurations, if it lists any."""
    return rule(files) if (rule := card_rule(folder, config, sees_all=True)) else None


def card_rule(folder: Path, config: str | None, *, sees_all: bool = False) -> CardRule | None:
    """Return a function that divides files as the folder's README.md says, if that lists configurations.

    With `sees_all`, it is given all the files at once, and so can tell that one is missing.
    """
    configs = _configs(folder / "README.md")
    if not configs:
        if config is not None:
            raise UsageError(f"{folder} has no README.md that lists configurations. Leave out config=.")
        return None
    defaults = [name for name, each in configs.items() if each.get("default") or name == "default" or len(configs) == 1]
    if (name := config or next(iter(defaults), None)) not in configs:
        names = ", ".join(map(str, list(configs)[:40])) + ", ..." * (len(configs) > 40)
        raise InputError(f"{folder} holds the configurations {names}. Choose one with config= (--config).")
    return functools.partial(_listed_splits, configs[name], sees_all)


def _listed_splits(config: Mapping[str, Any], sees_all: bool, files: Mapping[Path, Sequence[str]]) -> Splits | None:
    base, listed = PurePosixPath(config.get("data_dir") or ""), config.get("data_files")
    if not listed:
        depth = len(base.parts)
        return named_splits({path: parts[depth:] for path, parts in files.items() if parts[:depth] == base.parts})
    entries = listed if isinstance(listed, list) else [listed]
    if not all(isinstance(each, dict) for each in entries):
        entries = [{"split": "train", "path": entries}]
    elif isinstance(listed, dict) and "path" not in listed:
        entries = [{"split": split, "path": patterns} for split, patterns in listed.items()]
    splits: Splits = {}
    for entry in entries:
        patterns = entry.get("path") if isinstance(entry.get("path"), list) else [entry.get("path")]
        found = splits.setdefault(str(entry.get("split", "train")), [])
        for pattern in (_regex(str(base / str(each))) for each in patterns):
            found += sorted({path for path, parts in files.items() if pattern.fullmatch("/".join(parts))} - {*found})
        named = (str(base / str(each)) for each in patterns if not glob.has_magic(str(each)))
        if sees_all and found and (gone := sorted({*named} - {"/".join(files[path]) for path in found})):
            raise InputError(
                f"README.md lists {gone[0]} with {found[0]}, and it is missing. Fetch it, or give a pattern."
            )
    return {split: paths for split, paths in splits.items() if paths} or None


def _configs(card: Path) -> dict[str, dict[str, Any]]:
    if not card.is_file():
        return {}
    import yaml

    try:
        found = _CARD.match(read_text(card))
        fields = yaml.safe_load(found[1]) if found else None
    except (Misfit, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{card} cannot be read ({cause}). Mend it, or name the files with a pattern.") from None
    configs = fields.get("configs") if isinstance(fields, dict) else None
    listed = [each for each in configs if isinstance(each, dict)] if isinstance(configs, list) else []
    return {str(each.get("config_name", "default")): each for each in listed}


def _regex(pattern: str) -> re.Pattern[str]:
    def translated(part: re.Match[str]) -> str:
        is_set = len(part[0]) > 2 and part[0][0] == "["
        return part[0].replace("[!", "[^", 1) if is_set else _WILDCARDS.get(part[0], re.escape(part[0]))

    return re.compile(re.sub(r"\*\*/|\*\*|\[!?\w[\w-]*\]|.", translated, pattern))


def chosen_split(splits: Splits, split: str | None, origin: object) -> list[Path]:
    """Return one split's files. With no choice there must be only one split, so that none is mixed into another."""
    names = chosen_names(splits, split, origin, lambda paths: f"{count(len(paths), 'file')}, such as {paths[0].name}")
    paths = dict.fromkeys(path for name in names for path in splits[name])
    return sorted(paths) if split in (None, ALL) else list(paths)


def chosen_names(
    splits: Mapping[str, Sequence[T]], split: str | None, origin: object, in_words: Callable[[Sequence[T]], str]
) -> list[str]:
    """Return the names of the splits that the user has chosen. `in_words` describes a split's files for an error."""
    if split == ALL or (split is None and len(splits) <= 1):
        return list(splits)
    shown = {"train" if name == UNNAMED and "train" not in splits else name: name for name in splits}
    if split is not None:
        found = []
        for wanted in str(split).split("+"):
            alike = (name for name in shown if _usual(name) == _usual(wanted))
            if (name := wanted if wanted in shown else next(alike, None)) is None:
                break
            found.append(shown[name])
        else:
            return found
    listed = ", ".join(
        f"{name or 'no split'} ({in_words(splits[own])})" for name, own in sorted(shown.items()) if splits[own]
    )
    problem = "holds several splits" if split is None else f"has no split {split!r}. It holds"
    raise InputError(f'{origin} {problem}: {listed}. Choose one with split= (--split), or all with split="all".')


def _usual(name: str) -> str:
    return _SPLIT_OF.get(name.lower(), name.lower())
