"""Read a profile from YAML as people save it, through its chain of `extends`."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

import yaml
from bs4 import UnicodeDammit
from pydantic import ValidationError, create_model

from flatsharp import register
from flatsharp._plugins import load_plugins
from flatsharp.data import DATASETS, dataset_name
from flatsharp.errors import ambiguous, unknown
from flatsharp.locations import SHIPPED, SHIPPED_PLUGINS, working_folder
from flatsharp.study.profile import Profile
from flatsharp.study.schema import Doubtful, Experiment, KeyedError, listed, model_name
from flatsharp.study.seeds import COMMA_IN_NUMBER

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # after aliases are expanded
MAX_DEPTH = 16

Keys = tuple[str | int, ...]
_SPELLINGS: dict[object, Callable[[str], str]] = {"datasets": dataset_name, "models": model_name}
_ON_DISK = ("extends", "name", "folder", "pretrained")
_PAIR = re.compile(r"(?<!\S)[0-9]+,[0-9]+([eE][+-]?[0-9]+)?(?!\S)")


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / "params").glob("[!_]*.yaml"))}


def load_profile(name_or_file: str | Path) -> Profile:
    """A shipped profile by name, or any by file. Errors name the file and the key."""
    layers: dict[Path, dict[str, Any]] = {}  # the profile itself, then what it extends
    path: Path | None = _locate(str(name_or_file), Path.cwd(), working_folder())
    while path:
        layers[path] = _read(path)
        parent, child = layers[path].pop("extends", None), path
        try:
            path = _locate(str(parent), child.parent) if parent else None
        except ValueError as error:
            raise ValueError(f"{child}: extends: {error}") from None
        if path in layers:
            raise ValueError(f"{child}: extends: {parent} leads back to this file")
    merged: dict[str, Any] = {}
    for file, layer in reversed(layers.items()):
        for key in layer.keys() & {"plugins", "notebooks"}:  # these add to the inherited lists
            if (names := layer[key]) is not None:
                paths = [_code_file(str(name), file.parent) for name in listed(names)]
                layer[key] = list(dict.fromkeys([*merged.get(key, ()), *paths]))
        merged = _merge(merged, layer)
        if file != next(iter(layers)):  # what a profile says of itself is not true of a changed one
            merged |= {"description": f"changed from {file.stem}", "caveat": ""}
            merged.pop("name", None)
    merged = {k: v for k, v in merged.items() if v is not None or k not in ("plugins", "notebooks")}
    load_plugins([*SHIPPED_PLUGINS, *merged.get("plugins", ())])
    for name in (name for name, part in register.section.items() if part.optional):
        # It has data of its own, which a profile that chooses its `datasets` has not asked for.
        if name not in next((each for each in layers.values() if {name, "datasets"} & {*each}), ()):
            merged.pop(name, None)
    sections = dict.fromkeys(notebooks(merged.get("notebooks", ())), Experiment)
    sections |= {name: part.function for name, part in register.section.items()}  # type: ignore[misc]
    try:
        profile = _profile_type(tuple(sections.items())).model_validate(
            {"name": next(iter(layers)).stem} | merged
        )
    except ValidationError as error:
        raise ValueError(_explain(error.errors()[0], layers)) from None
    if "/" in profile.name or not profile.name.strip("."):
        raise ValueError(f"{next(iter(layers))}: name: {profile.name!r} cannot name a folder")
    return profile


def notebooks(own: Iterable[str] = ()) -> dict[str, Path]:
    """The shipped notebooks, then a profile's `own`, by their names without the number."""
    paths = [*sorted((SHIPPED / "notebooks").glob("[0-9][0-9]_*.py")), *map(Path, own)]
    for path in paths:
        if not path.is_file():
            raise ValueError(
                f"{path}: this notebook is missing; correct `notebooks` in the profile"
            )
    return {re.sub(r"^\d+_", "", normalize("NFC", path.stem)): path for path in paths}


@cache
def _profile_type(sections: tuple[tuple[str, Any], ...]) -> type[Profile]:
    fields: Any = {}
    for name, kind in sections:
        if not (isinstance(kind, type) and issubclass(kind, Experiment)):
            raise register.section[name].error("must be a subclass of Experiment")
        if name not in Profile.model_fields:
            fields[name] = (kind, kind())
    return create_model("Profile", __base__=Profile, **fields)


def _locate(text: str, *folders: Path) -> Path:
    shipped = shipped_profiles()
    if text in shipped:
        return shipped[text]
    for folder in folders:
        for name in (text, f"{text}.yaml", f"params/{text}.yaml"):
            if (path := folder / Path(name).expanduser()).is_file():
                return path.resolve()
    raise ValueError(f"{unknown('profile', text, shipped)}, or the path of a YAML file")


def _code_file(name: str, folder: Path) -> str:
    forms = [folder / Path(normalize(form, name)).expanduser() for form in ("NFC", "NFD")]
    return str(next(filter(Path.exists, forms), forms[0]).resolve())


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1) or b"\n"  # UnicodeDammit complains of no bytes
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a profile")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    lines = re.split(r"\r\n?|\n", text.replace("\N{NO-BREAK SPACE}", " "))
    text = "\n".join(map(_without_tabs, lines))
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"{path} is not a YAML text file") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} holds no `key: value` lines; begin with `extends: quick`")
    layer = _plain(root, path)
    _anchor_paths(layer, path.parent)
    return layer


def _without_tabs(line: str) -> str:
    """YAML allows tabs at a line's end, before a comment and after punctuation; PyYAML does not."""
    between = r"(?<=[:,\[{-])[ \t]++|(?<![ \t])[ \t]++(?=[#\]}])"
    return re.sub(between, lambda gap: gap[0].replace("\t", " "), line.rstrip(" \t"))


def _plain(root: yaml.Node, path: Path) -> Any:
    """Dicts, lists and *strings*: the schema types each value, since YAML's own guesses make
    `5e-4` a string and `010` eight."""
    count = 0

    def convert(node: yaml.Node, keys: tuple[str, ...]) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or len(keys) > MAX_DEPTH:
            raise ValueError(f"{path} is over the limit of {MAX_VALUES:,} values, {MAX_DEPTH} deep")
        if isinstance(node, yaml.ScalarNode):
            text = node.value.strip()
            if keys[-2:] != ("datasets", "") and keys[-1] not in _ON_DISK:
                text = normalize("NFC", text)  # macOS may part an accent from its letter
            return None if node.tag.endswith(":null") else text
        place = f"{path}, line {node.start_mark.line + 1}: {'.'.join(keys)}"
        if isinstance(node, yaml.SequenceNode):
            items = [convert(item, (*keys, "")) for item in node.value]
            written = _as_written(node.value)
            if number := COMMA_IN_NUMBER.search(written):
                raise ValueError(f"{place}: {ambiguous(number[0])}")
            if pair := _PAIR.search(written):
                items = Doubtful(items)
                items.where, items.number = place, pair[0]
            return items
        for (name, left), (right, rest) in pairwise(node.value):  # `{rho: 0,05}` has a key `05`
            if rest.value == "" and re.fullmatch(
                r"[0-9.-]+,[0-9]\S*", n := _as_written([left, right])
            ):
                raise ValueError(f"{place}{'.' * bool(keys)}{name.value}: {ambiguous(n)}")
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            spell = _SPELLINGS.get(keys[-1] if keys else None, str)
            key = spell(str(convert(key_node, (*keys, ""))))
            where = f"{path}, line {key_node.start_mark.line + 1}: {'.'.join((*keys, key))}"
            if key in own:
                raise ValueError(f"{where} is given twice; keep one")
            if key == "<<":
                own[key] = convert(value_node, keys)
                if not isinstance(own[key], dict):
                    raise ValueError(f"{where} takes one alias of a section")
            elif value_node.value == "" and value_node.tag.endswith(":null"):
                if spell is not model_name:  # `vit:` alone is that model with no keys of its own
                    raise ValueError(f"{where} has no value; give one, or null to remove it")
                own[key] = {}
            else:
                own[key] = convert(value_node, (*keys, key))
        return own.pop("<<", {}) | own

    try:
        return convert(root, ())
    except RecursionError:
        raise ValueError(f"{path} has an alias that holds itself") from None


def _as_written(nodes: list[yaml.Node]) -> str:
    """The bare values, with a comma between those that only a comma parts, and else a space."""
    text, end = "", None
    for node in nodes:
        bare = isinstance(node, yaml.ScalarNode) and not node.style
        text += ("," if node.start_mark.index - 1 == end else " ") + (node.value if bare else "?")
        end = node.end_mark.index
    return text.strip()


def _anchor_paths(section: dict[str, Any], folder: Path) -> None:
    """Read `folder` and `pretrained` from the profile's own folder, where they exist there."""
    for key, value in section.items():
        if isinstance(value, dict):
            _anchor_paths(value, folder)
        elif key in ("folder", "pretrained") and isinstance(value, str) and value != "imagenet":
            path = folder / Path(value).expanduser()
            section[key] = str(path) if path.exists() else value


def _merge(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key, other values replace, and null removes."""
    merged = dict(parent)
    for key, value in child.items():
        if value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict):
            inherited = merged.get(key)
            merged[key] = _merge(inherited if isinstance(inherited, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def _explain(error: Any, layers: dict[Path, dict[str, Any]]) -> str:
    keys: Keys = tuple(key for key in error["loc"] if key != "[key]")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, KeyedError):
        keys += cause.keys
    if cause:
        problem = str(cause)
    elif error["type"] == "literal_error":
        problem = unknown("value", error["input"], error["ctx"]["expected"].split("'")[1::2])
    elif error["type"].endswith("_parsing") and re.search(r"[0-9],[0-9]", str(error["input"])):
        problem = ambiguous(error["input"])
    elif error["type"] == "missing":
        problem = "this key is required"
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"expected `key: value` lines here, not {error['input']!r}"
    elif error["type"] == "string_pattern_mismatch":
        problem = f"{error['input']!r} must be one word, without spaces or quotes"
    else:
        problem = f"{error['msg'].lower()}, not {error['input']!r}"
    if keys[:1] == ("datasets",) and error["loc"][2:] in ((), ("models",)) and len(keys) > 1:
        known = [
            *DATASETS,
            *(n for layer in list(layers.values())[1:] for n in layer.get("datasets") or ()),
        ]
        if keys[1] not in known:
            problem += f" (if it is not your own: {unknown('data set', keys[1], DATASETS)})"
    # The nearest file of the chain that says the most about this key.
    file = max(layers, key=lambda path: _depth(layers[path], keys))
    return f"{file}: {'.'.join(key for key in keys if isinstance(key, str))}: {problem}"


def _depth(section: Any, keys: Keys) -> int:
    found = keys and isinstance(section, dict) and keys[0] in section
    return 1 + _depth(section[keys[0]], keys[1:]) if found else 0
