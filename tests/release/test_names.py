"""Whatever the release's manual and notebooks import, or an `__all__` lists, is where it was."""

import ast
import json
import re

SIGNATURES = """
import importlib, inspect, json
found = {}
for module, name in %r:
    value = getattr(importlib.import_module(module), name)
    members = {name: value}
    if inspect.isclass(value) and value.__module__.startswith("flatsharp"):
        members |= {f"{name}.{k}": v for k, v in vars(value).items() if not k.startswith("_")}
    for key, member in members.items():
        try:
            found[f"{module}.{key}"] = [
                (p.name, p.kind == p.KEYWORD_ONLY, p.default is not p.empty or "VAR" in p.kind.name)
                for p in inspect.signature(member).parameters.values()
            ]
        except (TypeError, ValueError):
            found[f"{module}.{key}"] = None  # not a function
print(json.dumps(found))
"""


def promised(release):
    pages = [release / "README.md", *release.glob("docs/*.md")]
    sources = [path.read_text() for path in release.glob("notebooks/*.py")]
    sources += [b for p in pages for b in re.findall(r"```python\n(.*?)```", p.read_text(), re.S)]
    for source in sources:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flatsharp"):
                yield from ((node.module, alias.name) for alias in node.names)
    for path in release.glob("flatsharp/**/__init__.py"):
        module = ".".join(path.parent.relative_to(release).parts)
        for listed in re.findall(r"^__all__ = (\[.*?\])", path.read_text(), re.S | re.M):
            yield from ((module, name) for name in ast.literal_eval(listed))


def test_every_name_imports_and_takes_the_arguments_it_took(release, both_versions):
    names = sorted(set(promised(release)))
    assert len(names) > 75
    before, after = map(json.loads, both_versions(SIGNATURES % names))
    assert before.keys() - after.keys() == set()
    for name, old in [item for item in before.items() if item[1] is not None]:
        new = after[name]
        positional = [p[0] for p in old if not p[1]]
        assert [p[0] for p in new[: len(positional)]] == positional, name
        assert {p[0] for p in old} <= {p[0] for p in new}, name
        assert {p[0] for p in new if not p[2]} <= {p[0] for p in old if not p[2]}, name
