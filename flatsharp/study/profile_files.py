"""Find a profile, and lay it on what it extends and on base.yaml."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

from flatsharp._plugins import load_plugins
from flatsharp.data import DATASETS
from flatsharp.errors import unknown
from flatsharp.locations import BASE, SHIPPED, SHIPPED_PLUGINS, working_folder
from flatsharp.study.profile import Profile, checked_profile
from flatsharp.study.profile_text import read_file, read_value
from flatsharp.study.schema import KeyedError, listed
from flatsharp.training.spec import fingerprint

Layer = dict[str, Any]


def shipped_profiles() -> dict[str, Path]:
    files = sorted((SHIPPED / "params").glob("*.yaml"))
    return {path.stem: path for path in files if path.stem != "base"}


def load_profile(
    profile: str | Path | Mapping[str, Any],
    changes: Mapping[str, Mapping[str, object]] | None = None,
) -> Profile:
    """A shipped profile by name, or any by file or as a mapping. Errors name the file and the key.

    `changes` are a notebook's parameters, as `{section: {setting: value}}`; None changes nothing.
    """
    layers = _chain(profile)
    (_, top), *parents = layers.items()
    keys = copy.deepcopy(BASE)
    for layer in reversed(layers.values()):
        keys = _laid_on(keys, layer)
    # What a profile says of itself is not true of a changed one.
    about = f"changed from {Path(parents[0][0]).stem}" if parents else ""
    keys |= {"description": top.get("description") or about, "caveat": top.get("caveat") or ""}
    for name in (name for name in keys if _under(_under(keys, name), "datasets")):
        # A profile that chooses its `datasets` has not asked for those of a section.
        if name not in next((each for each in layers.values() if {name, "datasets"} & {*each}), ()):
            keys[name]["datasets"] = {}
    if changes:
        layers = {"parameters": _parameters(changes, keys)} | layers
        keys = _laid_on(keys, layers["parameters"])
    load_plugins([*SHIPPED_PLUGINS, *keys["plugins"]])
    try:
        return checked_profile(keys, [_section_of(Path(path)) for path in keys["notebooks"]])
    except KeyedError as error:
        raise ValueError(_explain(error, layers)) from None


def notebooks(own: Iterable[str] = ()) -> dict[str, Path]:
    """The shipped notebooks, then a profile's `own`, by their names without the number."""
    paths = [*sorted((SHIPPED / "notebooks").glob("[0-9][0-9]_*.py")), *map(Path, own)]
    return {_section_of(path): path for path in paths}


def _section_of(notebook: Path) -> str:
    if not notebook.is_file():
        raise ValueError(
            f"{notebook}: this notebook is missing; correct `notebooks` in the profile"
        )
    return re.sub(r"^\d+_", "", normalize("NFC", notebook.stem))


def _chain(profile: str | Path | Mapping[str, Any]) -> dict[str, Layer]:
    """The profile's own keys and then those of what it extends, by where they come from."""
    if isinstance(profile, Mapping) or str(profile).lstrip().startswith("{"):
        origin, folder, layer = "profile", working_folder(), read_value(profile, "profile")
        name = f"{Path(str(layer.get('extends', 'base'))).stem}-{fingerprint(layer)[:8]}"
    else:
        path = _locate(str(profile), Path.cwd(), working_folder())
        origin, folder, layer, name = str(path), path.parent, read_file(path), path.stem
    layer["name"] = layer.get("name") or name
    layers = {origin: _anchored(layer, folder)}
    while parent := layers[origin].get("extends"):
        try:
            path = _locate(str(parent), folder)
        except ValueError as error:
            raise ValueError(f"{origin}: extends: {error}") from None
        if str(path) in layers:
            raise ValueError(f"{origin}: extends: {parent} leads back to this file")
        origin, folder = str(path), path.parent
        layers[origin] = _anchored(read_file(path), folder)
    return layers


def _parameters(changes: Mapping[str, Mapping[str, object]], keys: Layer) -> Layer:
    """A notebook's parameters as one more layer."""
    layer: Layer = {section: {} for section in changes}
    for section, settings in changes.items():
        known = _under(keys, section) | _under(BASE, section)
        for key, given in settings.items():
            value = read_value(given, "parameters", section, key)
            several = isinstance(known[key], list) if key in known else "," in str(value)
            if several and isinstance(value, str):  # `0,0.05`, or a bare value
                value = read_value(f"[{value}]", "parameters", section, key)
            if value is not None:
                layer[section][key] = value
    return _anchored(layer, working_folder())


def _locate(text: str, *folders: Path) -> Path:
    shipped = shipped_profiles()
    if text in shipped:
        return shipped[text]
    for folder in folders:
        for name in (text, f"{text}.yaml", f"params/{text}.yaml"):
            if (path := _path(folder, name)).is_file():
                return path.resolve()
    raise ValueError(f"{unknown('profile', text, shipped)}, or the path of a YAML file")


def _anchored(layer: Layer, folder: Path, top: bool = True) -> Layer:
    """Read paths from the profile's own folder: those of data and weights if they exist there."""
    for key, value in layer.items():
        if top and key in ("plugins", "notebooks") and value is not None:
            layer[key] = [str(_path(folder, name).resolve()) for name in listed(value)]
        elif isinstance(value, dict):
            _anchored(value, folder, top=False)
        elif key in ("folder", "pretrained") and isinstance(value, str) and value != "imagenet":
            layer[key] = str(path) if (path := _path(folder, value)).exists() else value
    return layer


def _path(folder: Path, name: object) -> Path:
    return folder / Path(str(name)).expanduser()


def _laid_on(keys: Layer, layer: Layer) -> Layer:
    """`layer` over `keys`. Its `seeds` and `training` win over inherited ones below them."""
    layer = copy.deepcopy(layer)
    if layer.pop("extends", None) and layer.get("seeds") is not None:
        for section in (_under(keys, name) for name in keys):
            for part in (part for part in (section, *_models(section)) if "seeds" in part):
                part["seeds"] = layer["seeds"]
        for model in _models(keys):
            model.pop("seeds", None)
    for key, value in _under(layer, "training").items():
        for model in _models(keys) if value is not None else ():
            model.pop(key, None)
    for key in ("plugins", "notebooks"):  # these add to the inherited lists
        if layer.get(key) is not None:
            layer[key] = list(dict.fromkeys(keys[key] + layer[key]))
    return _merge(keys, layer, BASE)


def _merge(parent: Layer, child: Layer, base: Layer) -> Layer:
    """Mappings merge key by key, other values replace, and null goes back to `base` or removes."""
    merged = dict(parent)
    for key, value in child.items():
        if value is None and key in base:
            merged[key] = copy.deepcopy(base[key])
        elif value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict):
            merged[key] = _merge(_under(merged, key), value, _under(base, key))
        else:
            merged[key] = value
    return merged


def _under(keys: Layer, key: str) -> Layer:
    """The mapping under `key`. Whatever else stands there is refused later, by name."""
    return keys[key] if isinstance(keys.get(key), dict) else {}


def _models(section: Layer) -> list[Layer]:
    datasets = _under(section, "datasets")
    groups = [_under(_under(datasets, name), "models") for name in datasets]
    return [_under(models, name) for models in groups for name in models]


def _explain(error: KeyedError, layers: dict[str, Layer]) -> str:
    """The fault, with the nearest file of the chain that says the most about its key."""
    keys, problem = error.keys, str(error)
    if keys[0] == "datasets" and keys[2:] in ((), ("models",)) and len(keys) > 1:
        inherited = (name for layer in [*layers.values()][1:] for name in _under(layer, "datasets"))
        if keys[1] not in (known := dict.fromkeys([*DATASETS, *inherited])):
            problem += f" (if it is not your own: {unknown('data set', keys[1], known)})"
    origin = max(layers, key=lambda origin: _depth(layers[origin], keys))
    return f"{origin}: {'.'.join(keys)}: {problem}"


def _depth(layer: Layer, keys: tuple[str, ...]) -> int:
    return 1 + _depth(_under(layer, keys[0]), keys[1:]) if keys and keys[0] in layer else 0
