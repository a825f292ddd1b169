"""YAML as dicts, lists and *text*. The profile types each value, since YAML's own guesses make
`5e-4` a string and `010` eight."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

import yaml

from flatsharp.data import dataset_name
from flatsharp.study.schema import model_name
from flatsharp.study.seeds import COMMA_IN_NUMBER, ambiguous

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
_TOO_LARGE = f"is over the limit of 256 KiB and {MAX_DEPTH} levels, with its aliases written out"
_ON_DISK = ("extends", "name", "plugins", "notebooks", "folder", "pretrained")
_SPELLINGS: dict[tuple[str, ...], Any] = {("datasets",): dataset_name, ("models",): model_name}
_GAP = re.compile(r"(?<=\S)[ \t]+|^[ \t]+(?=[#\r\n]|$)", re.MULTILINE)  # not an indent


def read_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} {_TOO_LARGE}")
    layer = _read(path.read_bytes(), str(path), ())
    if not isinstance(layer, dict):
        raise ValueError(f"{path} holds no `key: value` lines; begin with `extends: quick`")
    return layer


def read_value(value: object, origin: str, *keys: str) -> Any:
    """A parameter, which is a Python value or the text of a YAML list or mapping."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        value = json.dumps(value, ensure_ascii=False, default=_for_json)
    return _read(value.encode(), origin, keys)


def _for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else str(value)


def _read(content: bytes, origin: str, keys: tuple[str, ...]) -> Any:
    try:
        text = yaml.reader.Reader(content).prefix(len(content)).rstrip("\0")
        # PyYAML takes neither a no-break space nor a tab for the gap between two words.
        text = _GAP.sub(lambda gap: gap[0].replace("\t", " "), text.replace("\xa0", " "))
        root = yaml.compose(text, yaml.SafeLoader)
        return root and _Walk(origin, text).plain(root, keys)
    except yaml.reader.ReaderError:
        raise ValueError(f"{origin} is not text that YAML can read; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ValueError(f"{origin}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except RecursionError:
        raise ValueError(f"{origin} {_TOO_LARGE}") from None


class _Walk:
    """One pass over a document's nodes, which refuses what YAML would silently misread."""

    def __init__(self, origin: str, text: str) -> None:
        self.origin, self.text, self.size = origin, text, 0

    def plain(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        self.size += 1 + len(node.value)
        if self.size > MAX_BYTES or len(keys) > MAX_DEPTH:
            raise ValueError(f"{self.origin} {_TOO_LARGE}")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            written = self.text[node.start_mark.index : node.end_mark.index] * bool(node.flow_style)
            if number := COMMA_IN_NUMBER.search(written):
                raise ValueError(f"{self.place(node, keys)}: {ambiguous(number[0])}")
            return [self.plain(item, keys) for item in node.value]
        if node.tag.endswith(":null"):
            return None
        as_typed = keys[-2:] == ("datasets", "") or (keys and keys[-1] in _ON_DISK)
        return node.value.strip() if as_typed else normalize("NFC", node.value.strip())

    def mapping(self, node: yaml.Node, keys: tuple[str, ...]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = _SPELLINGS.get(keys[-1:], str)(str(self.plain(key_node, (*keys, ""))))
            where = self.place(key_node, (*keys, key))
            if key in own:
                raise ValueError(f"{where} is given twice; keep one")
            if value_node.value != "" or not value_node.tag.endswith(":null"):
                own[key] = self.plain(value_node, keys if key == "<<" else (*keys, key))
            elif keys[-1:] == ("models",):  # `vit:` alone is that model with no keys of its own
                own[key] = {}
            elif own and key[:1].isdigit():  # `{rho: 0,05}` has a key `05`
                last, value = own.popitem()
                where = self.place(key_node, (*keys, last))
                raise ValueError(f"{where}: {ambiguous(f'{value},{key}')}")
            else:
                raise ValueError(f"{where} has no value; give one, or null to remove it")
            if not isinstance(own.get("<<", {}), dict):
                raise ValueError(f"{where} takes one alias of a section")
        return own.pop("<<", {}) | own

    def place(self, node: yaml.Node, keys: tuple[str, ...]) -> str:
        return f"{self.origin}, line {node.start_mark.line + 1}: {'.'.join(keys)}"
