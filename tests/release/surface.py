"""What users can rely on, as one fact a line. Run this with a release's code to record its facts.

An addition makes new lines; a removal or a change makes a recorded line go missing.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import typing
from pathlib import Path

import onnx_memopt
import onnx_memopt.passes
from onnx_memopt.cli import main

FOLDER = Path(__file__).parent
MODEL = FOLDER / "planned.onnx"
COMMANDS = ("optimize", "analyze", "verify", "list_passes")
SEARCH_HOOKS = {"propose"}
"""Its argument's type was never public."""
HANDED_OUT = {"Binding", "Report", "Result"}
"""Only the package makes these, so their constructors may change."""
PUBLIC_BASES = {
    "MemoptError",
    "InputError",
    "ValueError",
    "MemoryError",
    "MemoryPass",
    "InPlacePass",
}
KEYED_BY_MODEL_NAMES = {"shapes", "assumed"}
RUNS = {
    "optimize": [MODEL, "-o=out.onnx", "--budget=1GiB"],
    "analyze": ["analyze", MODEL, "--budget=1GiB", "--measure"],
    "verify": ["verify", MODEL, MODEL],
    "optimize-advice": [MODEL, "-o=out.onnx", "--advise"],
    "analyze-advice": ["analyze", MODEL, "--advise"],
}


def python_facts():
    for package in (onnx_memopt, onnx_memopt.passes):
        for name in package.__all__:
            public = getattr(package, name)
            yield f"{package.__name__} exports {name}"
            if inspect.isclass(public):
                yield from _class_facts(name, public)
            else:
                yield from _parameter_facts(name, public)


def _parameter_facts(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{name} requires {[p.name for p in parameters if p.default is p.empty]}"
    for position, parameter in enumerate(parameters):
        place = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
        yield f"{name} takes {parameter.replace(annotation=parameter.empty)} {place}"


def _class_facts(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("onnx_memopt")]
    yield from (f"{name} is a {b.__name__}" for b in cls.__mro__[1:] if b.__name__ in PUBLIC_BASES)
    if name not in HANDED_OUT and inspect.isfunction(cls.__init__):
        yield from _parameter_facts(name, cls)
    members = {member for base in own for member in vars(base) if not member.startswith("_")}
    for member in members - SEARCH_HOOKS - set(getattr(cls, "__dataclass_fields__", ())):
        content = getattr(cls, member)
        if callable(content):
            yield from _parameter_facts(f"{name}.{member}", content)
        else:
            yield f"{name} has {member}" + (f" = {content!r}" if isinstance(content, str) else "")
    yield from _field_facts(name, cls)


def _field_facts(name, annotation):
    """The fields of a record, and of the records within it."""
    for inner in typing.get_args(annotation):
        yield from _field_facts(name, inner)
    if dataclasses.is_dataclass(annotation):
        for field in dataclasses.fields(annotation):
            if not field.name.startswith("_"):
                yield f"{name} has {field.name}"
                if name.startswith(("Plan", "Report")):
                    hint = typing.get_type_hints(annotation)[field.name]
                    yield from _field_facts(f"{name}.{field.name}", hint)


def flag_facts():
    for command in COMMANDS:
        actions = importlib.import_module(f"onnx_memopt.cli.{command}").make_parser()._actions
        yield f"{command} requires {[a.option_strings or a.metavar for a in actions if a.required]}"
        for action in actions:
            kind = type(action).__name__.strip("_")
            for flag in action.option_strings:
                yield f"{command} {flag} is a {kind} with the default {action.default!r}"


def json_facts(run):
    """Runs a command, which may write into the current folder."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, RUNS[run]), "--dim=N=64", "--json=-", "--quiet"]) == 0
    summary = json.loads(printed.getvalue())
    return _json_facts(run, {"advice": summary["advice"]} if "advice" in run else summary)


def _json_facts(path, content):
    yield path
    if isinstance(content, list):
        for item in content:
            yield from _json_facts(f"{path}[]", item) if isinstance(item, dict) else ()
    elif isinstance(content, dict) and path.rpartition(".")[2] not in KEYED_BY_MODEL_NAMES:
        for key, item in content.items():
            yield from _json_facts(f"{path}.{key}", item)


if __name__ == "__main__":
    found = {"python": python_facts(), "flags": flag_facts()} | {r: json_facts(r) for r in RUNS}
    recorded = {part: sorted(set(facts)) for part, facts in found.items()}
    (FOLDER / "0.1.0.json").write_text(json.dumps(recorded, indent=1) + "\n")
