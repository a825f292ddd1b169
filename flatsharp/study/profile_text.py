"""YAML as dicts, lists and *text*. The profile types each value, since YAML's own guesses make
`5e-4` a string and `010` eight."""

import re
from typing import Any

import yaml

from flatsharp.data import dataset_name
from flatsharp.study.schema import ambiguous, model_name
from flatsharp.study.seeds import COMMA_IN_NUMBER

MAX_SIZE = 256 * 1024
_SPELLINGS: dict[str, Any] = {"datasets": dataset_name, "models": model_name}
_GAP = re.compile(r"(?<=\S)[ \t]+|^[ \t]+(?=[#\r\n]|$)", re.MULTILINE)  # not an indent


def read_yaml(source: str | bytes, origin: object) -> Any:
    """What `source` holds, with one spelling for each data set and model."""
    try:
        text = yaml.reader.Reader(source).prefix(len(source)).rstrip("\0").replace("\xa0", " ")
        # People type tabs and paste no-break spaces between words, and PyYAML takes neither.
        return yaml.load(_GAP.sub(lambda gap: gap[0].replace("\t", " "), text), _Loader)
    except yaml.reader.ReaderError:
        raise ValueError(f"{origin} is not text that YAML can read; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
        hint = "; check the indents, which must be spaces" if syntax else ""
        raise ValueError(f"{origin}, line {line}: {error.problem}{hint}") from None
    except RecursionError:
        raise ValueError(f"{origin} is nested too deeply") from None


class _Loader(yaml.SafeLoader):
    """Guesses at no type, and refuses what YAML would silently misread."""

    yaml_implicit_resolvers: dict[Any, Any] = {}
    size = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        under = index.value if isinstance(index, yaml.ScalarNode) else ""
        given: dict[str, object] = {}
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be a name")
            key.value = name = _SPELLINGS.get(under, str)(key.value)
            if name in given:
                raise _fault(key, f"{name} is given twice; keep one")
            if value.tag == "!blank" and under != "models":  # `vit:` is that model as it comes
                if given and name[:1].isdigit():  # `{rho: 0,05}` has a key `05`
                    raise _fault(key, ambiguous(f"{given.popitem()[1]},{name}"))
                raise _fault(key, f"{name} has no value; give one, or null to remove it")
            given[name] = value.value
        return node

    def construct_object(self, node: yaml.Node, deep: bool = True) -> Any:
        self.size += 1 + len(node.value)
        if self.size > MAX_SIZE:
            raise _fault(node, "this is over the limit of 256 KiB, with its aliases written out")
        self.constructed_objects.clear()  # so each alias is a copy, and is counted
        value = super().construct_object(node, deep=True)
        written = ",".join(map(str, value)) if isinstance(value, list) else ""
        if number := COMMA_IN_NUMBER.search(written):
            raise _fault(node, ambiguous(number[0]))
        return value


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("(~|null|Null|NULL)$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), None)
_Loader.add_implicit_resolver("!blank", re.compile("$"), None)
_Loader.add_constructor("!blank", lambda *_: {})
