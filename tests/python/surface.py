"""The public names, flags, and JSON and protocol fields.

Run this file to update tests/fixtures/surface.txt. It adds what is new, and removes what has gone
only if CHANGELOG.md names it.
"""

import ast
import contextlib
import importlib
import inspect
import json
import pkgutil
import re
import shutil
import sys
import tempfile
import textwrap
import types
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet

import sparsekv
from support import ROOT, Servers, cli, run

RECORD = ROOT / "tests/fixtures/surface.txt"
NOT_CONSTRUCTED_BY_USERS = {
    *("Store", "Client", "ReadOnlyStore", "Variable", "SparseVariable", "DenseVariable"),
    *("Spec", "SaveResult", "StoreStats", "VariableStats", "DistributedOptimizer", "Servers"),
    "BackgroundError",
}
PROTOCOL_METHODS = re.compile("__(call|contains|enter|getitem|iter|len)__")


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self":
            continue
        place = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else position
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({stars}{parameter.name}{default}) {place}"


def attributes(cls):
    """The attributes that the class declares, and those that its methods set."""
    yield from [*vars(cls), *inspect.get_annotations(cls)]
    for method in filter(inspect.isfunction, vars(cls).values()):
        if method.__code__.co_filename.startswith(sparsekv.__path__[0]):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                match node:
                    case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                        yield node.attr


def members(name, cls):
    if issubclass(cls, tuple):
        # Programs unpack it, so it cannot even gain a field.
        yield f"{name} unpacks as {', '.join(cls._fields)}"
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or hasattr(sparsekv, base.__name__):
            yield f"{name} is a {base.__name__}"
    # A public base's members are recorded under that base.
    own = [cls, *(b for b in cls.__mro__[1:] if is_private_base(b))]
    for member in {m for base in own for m in attributes(base)}:
        value = inspect.getattr_static(cls, member, None)
        if member == "__init__" and cls.__name__ not in NOT_CONSTRUCTED_BY_USERS:
            yield from parameters(name, value)
        elif not member.startswith("_") or PROTOCOL_METHODS.fullmatch(member):
            yield f"{name}.{member}"
            if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
                yield from parameters(f"{name}.{member}", getattr(cls, member))


def is_private_base(cls):
    return cls.__module__.startswith("sparsekv") and not hasattr(sparsekv, cls.__name__)


class Placeholders(types.ModuleType):
    """A module that has an empty class of every name."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


@contextlib.contextmanager
def placeholders_for_torchrec():
    """Lets sparsekv.torchrec be imported, since TorchRec cannot share this environment."""
    source = "".join(file.read_text() for file in ROOT.glob("python/sparsekv/torchrec/*.py"))
    names = {"torchrec", *re.findall(r"^from (torchrec\S*) import", source, re.MULTILINE)}
    sys.modules.update({name: Placeholders(name) for name in names})
    try:
        yield
    finally:
        for name in [n for n in sys.modules if n in names or n.startswith("sparsekv.torchrec")]:
            del sys.modules[name]
        vars(sparsekv).pop("torchrec", None)


def names_in(module_name):
    module = importlib.import_module(module_name)
    for member in module.__all__:
        name, value = f"{module_name}.{member}", getattr(module, member)
        yield name
        if inspect.isclass(value):
            yield from members(name, value)
        elif inspect.isfunction(value):
            yield from parameters(name, value)


def python_names():
    found = pkgutil.walk_packages(sparsekv.__path__, "sparsekv.")
    for name in ["sparsekv", *(each.name for each in found if "._" not in each.name)]:
        needs_torchrec = name == "sparsekv.torchrec"
        with placeholders_for_torchrec() if needs_torchrec else contextlib.nullcontext():
            yield from names_in(name)


def arguments(command, text):
    for names, choices in re.findall(r"^  (-[-\w,]+)(?: \w+:\{(.*?)\})?", text, re.MULTILINE):
        for flag in names.split(","):
            yield f"{command} {flag}"
            yield from (f"{command} {flag} {choice}" for choice in choices.split(",") if choice)
    positionals = text.partition("Positionals:")[2].partition("Options:")[0]
    for place, name in enumerate(re.findall(r"^  (\w+)", positionals, re.MULTILINE)):
        yield f"{command} {name} {place}"


def flags():
    text = cli("--help").stdout
    yield from arguments("sparsekv", text)
    for command in re.findall(r"^  (\w+)", text.partition("Subcommands:")[2], re.MULTILINE):
        yield command
        yield from arguments(command, cli(command, "--help").stdout)


def paths(scope, value):
    if isinstance(value, list):
        for item in value:
            yield from paths(scope, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{scope}.{name}"
            # A spec's fields belong to the save format, which other tests check.
            yield from paths(f"{scope}.{name}", None if name == "spec" else item)


def json_fields():
    release = ROOT / "tests/fixtures/releases/0.1.0"
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch), 1) as servers:
        clicks = Path(scratch, "clicks.csv")
        clicks.write_text("label,user\n" + "".join(f"{i % 3 % 2},{i % 7}\n" for i in range(200)))
        with sparsekv.connect(servers.addresses) as kv:
            kv.create_sparse("emb", 1)
        data = shutil.copytree(release / "data", Path(scratch, "data"))
        for command, *rest in [
            *(
                ["inspect", store]
                for store in (release / "save", data, f"grpc://{servers.addresses}")
            ),
            ["bench", "--rows=100", "--seconds=0.01"],
            ["train", clicks],
        ]:
            yield from paths(command, json.loads(cli(command, *rest, "--json").stdout))


def enum_values(scope, enums):
    return (f"{scope}{e.name}.{v.name} = {v.number}" for e in enums for v in e.value)


def fields(scope, messages):
    for message in messages:
        name = scope + message.name
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            repeated = "repeated " * (field.label == field.LABEL_REPEATED)
            yield f"{name}.{field.name} = {field.number} {repeated}{kind}"
        yield from enum_values(f"{name}.", message.enum_type)
        yield from fields(f"{name}.", message.nested_type)


def protocol():
    with tempfile.NamedTemporaryFile() as output:
        source = [f"-I{ROOT / 'rpc/wire'}", "sparsekv/v1/sparsekv.proto"]
        run([sys.executable, "-m", "grpc_tools.protoc", f"-o{output.name}", *source])
        [file] = FileDescriptorSet.FromString(output.read()).file
    yield from fields("", file.message_type)
    yield from enum_values("", file.enum_type)
    for service in file.service:
        for call in service.method:
            request = "stream " * call.client_streaming + call.input_type
            yield f"{file.package}.{service.name}/{call.name}({request}) {call.output_type}"


def present():
    kinds = {
        "python": python_names(),
        "command": flags(),
        "json": json_fields(),
        "protocol": protocol(),
    }
    return {f"{kind} {line}" for kind, lines in kinds.items() for line in lines}


def recorded():
    return set(RECORD.read_text().splitlines())


def name_of(line):
    """What the changelog calls it, such as `SparseVariable.shrink` or `serve --dir`."""
    name = re.split(r"\(| = | is a | unpacks as | \d+$", line.partition(" ")[2])[0]
    return name.removeprefix("sparsekv.")


def unexplained(gone, remaining, changelog):
    """The lines that the changelog's newest section does not name in backquotes.

    The name of a class or subcommand that has gone stands for all that it had.
    """
    newest = "".join(re.split(r"^## .*", changelog, flags=re.MULTILINE)[1:2])
    quoted = "\n".join(re.findall(r"`([^`]+)`", newest))
    removed = set(map(name_of, gone)) - set(map(name_of, remaining))

    def is_named(name):
        owners = [each for each in removed if name.startswith((f"{each}.", f"{each} "))]
        return any(
            re.search(rf"(?<![\w-]){re.escape(each)}(?![\w.-])", quoted) for each in [name, *owners]
        )

    return {line for line in gone if not is_named(name_of(line))}


def dropped_in_silence(now):
    """The recorded lines that are no longer true, and of which users have not been told."""
    gone = recorded() - now
    return gone and unexplained(gone, now, (ROOT / "CHANGELOG.md").read_text())


if __name__ == "__main__":
    now = present()
    kept = dropped_in_silence(now)
    RECORD.write_text("".join(f"{line}\n" for line in sorted(now | kept)))
    if names := sorted(set(map(name_of, kept))):
        sys.exit(f"Restore these, or name them in CHANGELOG.md with the upgrade step: {names}")
