"""The public interface as lines of one form, `name(parameters) -> result`, and what breaks it."""

import enum
import importlib
import inspect
import re

import torch

import dlinspect
from commands import BIN, output

MODULES = ["", ".api", ".compat", ".lightning", ".straggler"]


def signature_of(function):
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature([p for p in plain if p.name not in ("self", "cls")]))


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("dlinspect")]
    theirs = [base for base in kind.__mro__ if base not in ours]
    is_called = not issubclass(kind, (enum.Enum, BaseException, dlinspect.Inspector))
    yield name + (signature_of(kind) if is_called else "")
    for member in sorted({member for base in ours for member in vars(base)}):
        # What overrides Lightning's hooks follows Lightning.
        if not member.startswith("_") and not any(hasattr(base, member) for base in theirs):
            value = getattr(kind, member)
            yield f"{name}.{member}{signature_of(value) if inspect.isroutine(value) else ''}"


def describe_python():
    for module in (importlib.import_module(f"dlinspect{suffix}") for suffix in MODULES):
        for attribute in module.__all__:
            name, value = f"{module.__name__}.{attribute}", getattr(module, attribute)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name + (signature_of(value) if inspect.isroutine(value) else "")


def describe_ops():
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(schema for schema in schemas if re.match("dlinspect::[^_]", schema))


def describe_commands():
    listing = re.split("(?i)subcommands:", output("--help"))[1]
    for command in re.findall(r"^  (\S+)", listing, re.MULTILINE):
        usage = output(command, "--help").partition("Example:")[0]
        arguments, flags = [], []
        for entry in re.findall(r"^(?:  | {10}(?=-))(\S+(?:, +-\S+)*(?: \S+)*)", usage, re.M):
            names, _, value = re.sub(", +", ",", entry).partition(" ")
            default = "" if "REQUIRED" in value else "=None" if value.split(" ")[0] else "=False"
            for name in names.split(","):
                (flags if name.startswith("-") else arguments).append(name + default)
        yield f"dlinspect {command}({', '.join([*arguments, '*', *flags])})"
    for program in sorted(BIN.iterdir()):
        with program.open("rb") as file:
            if alias := re.search(rb'/dlinspect" (\S+) "\$@"', file.read(200)):
                yield f"{program.name} -> dlinspect {alias[1].decode()}"


def describe_interface():
    return [*describe_python(), *describe_ops(), *describe_commands()]


def split(line):
    """The name; the parameters that may be given by position; the others; the result."""
    head, _, result = line.partition(" -> ")
    name, _, inside = head.removesuffix(")").partition("(")
    parameters = inside.split(", ") if inside else []
    star = next((i for i, p in enumerate(parameters) if p.startswith("*")), len(parameters))
    return name, parameters[:star], [p for p in parameters[star:] if p != "*"], result


def still_works(old, new):
    """Whether every call that suited the old line means the same under the new one."""
    _, old_positional, old_named, old_result = split(old)
    _, positional, named, result = split(new)

    def stays(was, now):
        return now == was or now.startswith(f"{was}=")

    rest = [*positional[len(old_positional) :], *named]
    return (
        result == old_result
        and len(positional) >= len(old_positional)
        and all(map(stays, old_positional, positional))
        and all(any(stays(was, now) for now in rest) for was in old_named)
        and all("=" in now or now.startswith("*") or now in old_named for now in rest)
    )
