"""Writes docs/reference.md from the docstrings. Run it after changing a public one."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

MODULES = [
    "rkhs_jax",
    "rkhs_jax.kernels",
    "rkhs_jax.losses",
    "rkhs_jax.gp.criteria",
    "rkhs_jax.sklearn",
    "rkhs_jax.plot",
]
# Methods that other parts of the package call, and users do not.
INTERNAL = """
    kernel_for operands with_expansion
    admits between bounded capture check combine domain error expansion is_one_point isotropic kinks
    labels of_clean passed_on prepare profile raise_on_failure read_query replace require_domain
    scales shape smooth unit validity with_digits
"""
PAGE = Path(__file__).with_name("reference.md")


def public(module):
    """The name by which users reach each public function and class, and the object."""
    short = module.__name__.rpartition(".")[2]
    root = importlib.import_module("rkhs_jax")
    prefix = "rk" if module is root else f"rk.{short}" if short in root.__all__ else module.__name__
    objects = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    names = sorted(objects, key=lambda name: (inspect.isclass(objects[name]), name))
    return prefix, {name: objects[name] for name in names if not inspect.ismodule(objects[name])}


def own_docstring(obj):
    """Not an inherited one, nor the signature that a dataclass or named tuple makes up."""
    text = obj.__doc__ or ""
    made_up = inspect.isclass(obj) and re.fullmatch(rf"{obj.__name__}(\(.*\))?", text)
    return "" if made_up else inspect.cleandoc(text)


def call(name, obj):
    """How it is called, without annotations."""
    if isinstance(obj, property) or (inspect.isclass(obj) and issubclass(obj, Exception)):
        return name
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(obj).parameters.values()
        if parameter.name not in ("self", "remainder", "point_axes")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def is_result(obj):
    """Whether it is a class that the package returns, and users do not construct."""
    root = importlib.import_module("rkhs_jax")
    return inspect.isclass(obj) and obj in vars(root).values() and obj is not root.Function


def markdown(text):
    """A docstring, with its sections of "name: meaning" as lists."""

    def section(match):
        entries = re.split(r"\n(?=\S)", textwrap.dedent(match[2]).strip())
        items = (" ".join(entry.split()) for entry in entries)
        lines = (re.sub(r"^([\w*, ]+):", r"`\1`:", item) for item in items)
        return f"**{match[1]}**\n\n" + "".join(f"- {line}\n" for line in lines)

    sections = r"^(Args|Attributes|Raises|Returns):\n((?:    .*\n)+)"
    return re.sub(sections, section, text + "\n", flags=re.MULTILINE).strip()


def members(cls):
    """The methods and properties that the package gives to this class."""
    for name in sorted(set(dir(cls)) - set(INTERNAL.split())):
        member = getattr(cls, name, None)
        code = member.fget if isinstance(member, property) else member
        ours = inspect.isroutine(code) and str(getattr(code, "__module__", "")).startswith(
            "rkhs_jax"
        )
        if ours and not name.startswith("_"):
            yield name, member


def entry(name, obj):
    parts = [f"### `{name}`"]
    if not is_result(obj):
        parts.append(
            f"```text\n{textwrap.fill(call(name, obj), 96, subsequent_indent='    ')}\n```"
        )
    parts.append(markdown(own_docstring(obj)))
    if is_result(obj) and "Attributes:" not in own_docstring(obj):
        fields = [f"`.{field}`" for field in getattr(obj, "__dataclass_fields__", ())]
        parts += [f"Fields: {', '.join(fields)}."] if fields else []
    for own, member in members(obj) if inspect.isclass(obj) else ():
        text = markdown(own_docstring(member))
        parts.append(f"`.{call(own, member)}`" + (f": {text}" if text else ""))
    return "\n\n".join(parts)


def anchor(name, names):
    """As GitHub makes it, which numbers a heading that differs from an earlier one only in case."""
    twins = [other for other in names if other.lower() == name.lower()]
    return name.replace(".", "").lower() + ("-1" if twins.index(name) else "")


def page():
    parts = [
        "# Reference",
        "`python docs/build_reference.py` builds this page. `rk` is `rkhs_jax`.",
    ]
    for module in map(importlib.import_module, MODULES):
        prefix, objects = public(module)
        links = [f"[`{name.rpartition('.')[2]}`](#{anchor(name, objects)})" for name in objects]
        parts += [f"## `{prefix}`", markdown(own_docstring(module)), ", ".join(links)]
        parts += [entry(name, obj) for name, obj in objects.items()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
