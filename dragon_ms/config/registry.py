"""Parts that YAML chooses by name: callbacks, schedules, datasets and memories, ours and users' alike."""

import hashlib
import inspect
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_type_hints, overload

from pydantic import Field, PydanticUserError, SerializeAsAny, create_model, model_validator

from dragon_ms.config.loader.section import BadKey, BadKeys, Section, Text, UserPath, nearest
from dragon_ms.errors import ConfigError, DragonError
from dragon_ms.files import expand_home

ClassT = TypeVar("ClassT", bound=type)
SettingsT = TypeVar("SettingsT", bound="PartSettings")
Chosen = Annotated[SettingsT, SerializeAsAny()]
"""A field that holds any part of a kind, and dumps all of its keys."""

_AS_WRITTEN: dict[Any, Any] = {str: Text, Path: UserPath, str | None: Text | None, Path | None: UserPath | None}
_registered: dict[str, dict[str, type["PartSettings"]]] = defaultdict(dict)
"""By kind and name."""
_imported: dict[Path, list[type["PartSettings"]]] = {}
"""What each imported folder registered."""


class PartSettings(Section):
    """A table that chooses a part by name. Its other keys are the arguments of the part's constructor.

    A kind of part is a subclass that sets `part_kind`, and the class that users extend names it as `part_settings`.
    """

    part_kind: ClassVar[str]
    name_key: ClassVar[str] = "type"
    """The field that holds the part's name."""
    supplied: ClassVar[tuple[str, ...]] = ()
    """Arguments of a constructor that are not keys: `build` is given them."""
    inherited: ClassVar[tuple[str, ...]] = ()
    """Arguments that are keys, but need neither a value nor a default: `build` is given the job's."""

    part_name: ClassVar[str] = ""
    part_class: ClassVar[type]
    part_file: ClassVar[Path | None] = None
    """Where a user's part is defined."""

    @classmethod
    def choices(cls) -> list[type[Section]]:
        own = [section for section in _registered[cls.part_kind].values() if section.part_file is None]
        return [cls] if cls.part_name else [*own]

    @classmethod
    def named(cls: type[SettingsT], name: Any) -> type[SettingsT]:
        """The section of a registered part of this kind."""
        known: dict[str, Any] = _registered[cls.part_kind]
        if isinstance(name, str) and name in known:
            return known[name]
        if name is None:
            raise BadKey(cls.name_key, "is missing; docs/settings.md lists the types")
        problem = f"is {name!r}, but must be one of {', '.join(map(repr, known))}"
        if kind := next((kind for kind, names in _registered.items() if str(name) in names), None):
            problem = f"is {name!r}, which is a {kind}, not a {cls.part_kind}"
        elif guess := nearest(str(name), known):
            problem += f"; did you mean {guess}?"
        else:
            problem += f". For a {cls.part_kind} of your own, pass its folder as register_path"
        raise BadKeys([BadKey(cls.name_key, problem)])

    @model_validator(mode="wrap")
    @classmethod
    def _choose(cls, given: Any, parse: Callable[[Any], Any]) -> Any:
        if isinstance(given, PartSettings):
            return parse(given)
        if cls.part_name:
            return parse({cls.name_key: cls.part_name, **given} if isinstance(given, Mapping) else given)
        given = cls.prepare({} if given is None else given)
        if not isinstance(given, Mapping):
            return parse(given)
        field = cls.model_fields[cls.name_key]
        keys = (key for key, name in cls.field_of_key().items() if name == cls.name_key and key in given)
        name = next((given[key] for key in keys), None if field.is_required() else field.default)
        return cls.named(name).model_validate(given)

    def build(self, **supplied: Any) -> Any:
        """An instance of the part. It is given those of `supplied` that its constructor takes."""
        if isinstance(self, self.part_class):
            return self
        keys = {key: getattr(self, name) for key, name in self.field_of_key().items()}
        values = keys | {key: value for key, value in supplied.items() if keys.get(key) is None}
        try:
            return self.part_class(**{each.name: values[each.name] for each in _parameters(self.part_class)})
        except (ValueError, OSError) as error:  # how a constructor refuses its arguments
            raise ConfigError(f"The {self.part_kind} {self.part_name} cannot be built: {error}") from error

    @classmethod
    def takes(cls, argument: str) -> bool:
        return any(each.name == argument for each in _parameters(cls.part_class))

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, because the section of a constructor is in no module. Another process imports the same folder."""
        folder = next((folder for folder, sections in _imported.items() if type(self) in sections), None)
        state = self.__getstate__() | {"__dict__": {name: getattr(self, name) for name in type(self).model_fields}}
        return _blank, (folder, self.part_kind, self.part_name), state


def _blank(folder: Path | None, kind: str, name: str) -> PartSettings:
    if folder:
        import_parts(folder)
    if name not in _registered[kind]:
        raise ConfigError(f"Another process needs the {kind} {name}; move it to a folder, and set register_path.")
    return object.__new__(_registered[kind][name])


@overload
def register(part: ClassT, /) -> ClassT: ...
@overload
def register(*, name: str) -> Callable[[ClassT], ClassT]: ...
def register(part: Any = None, /, *, name: str | None = None) -> Any:
    """Makes a subclass of Callback, Dataset, Memory or Schedule available to YAML under its class name, or `name`."""
    if part is None:
        return partial(register, name=name)
    if not (isinstance(part, type) and (issubclass(part, PartSettings) or hasattr(part, "part_settings"))):
        raise ConfigError(
            f"{getattr(part, '__name__', part)} cannot be registered: it must be a subclass of dragon_ms.Callback, "
            "Dataset, Memory or Schedule"
        )
    name = name or part.__name__
    if inspect.isabstract(part):
        raise ConfigError(f"{name} must define {', '.join(sorted(part.__abstractmethods__))}")  # type: ignore[attr-defined]
    section = part if issubclass(part, PartSettings) else _section_of(part)
    section.part_name, section.part_class = name, part
    if part.__module__.partition(".")[0] != "dragon_ms":
        section.part_file = Path(getattr(sys.modules.get(part.__module__), "__file__", None) or "<input>").resolve()
    if (earlier := _registered[section.part_kind].get(name)) and _clashes(earlier, section):
        owner = f"defined in {earlier.part_file}" if earlier.part_file else "built in"
        raise ConfigError(f"a {section.part_kind} named {name} is already {owner}; rename the class")
    _registered[section.part_kind][name] = section
    return part


def _clashes(earlier: type[PartSettings], later: type[PartSettings]) -> bool:
    """A file may run twice, as in a notebook, and the folder of a later job takes over the names of an earlier one."""
    is_of_earlier_job = any(earlier in sections for sections in _imported.values())
    return earlier.part_file != later.part_file and not is_of_earlier_job


def _parameters(part: type) -> list[inspect.Parameter]:
    return [] if part.__init__ is object.__init__ else [*inspect.signature(part.__init__).parameters.values()][1:]  # type: ignore[misc]


def _section_of(part: Any) -> type[PartSettings]:
    """A section whose keys are the constructor's arguments."""
    kind, name = part.part_settings, part.__name__
    keys = [parameter for parameter in _parameters(part) if parameter.name not in kind.supplied]
    fields: dict[str, Any] = {}
    for key in keys:
        if key.kind not in (key.POSITIONAL_OR_KEYWORD, key.KEYWORD_ONLY):
            raise ConfigError(f"{name} takes {key}, which YAML cannot name; list each argument with its type")
        if key.annotation is key.empty:
            raise ConfigError(f"the argument {key.name} of {name} has no type; write it like `{key.name}: int`")
        if key.name in kind.field_of_key():
            raise ConfigError(f"the argument {key.name} of {name} is a key of every {kind.part_kind}; rename it")
        hint = get_type_hints(_annotating(key), part.__init__.__globals__, include_extras=True)[key.name]
        default = key.default if key.default is not key.empty else None if key.name in kind.inherited else ...
        declared = getattr(part, "__dataclass_fields__", {}).get(key.name)
        if declared and callable(declared.default_factory):
            default = declared.default_factory()
        hint = hint | None if default is None else hint
        annotation = Annotated[_AS_WRITTEN.get(hint, hint), Field(alias=key.name, validate_default=True)]  # type: ignore[valid-type]
        is_taken = hasattr(kind, key.name) or key.name.startswith(("_", "model_", "part_"))  # such as `copy`
        fields[f"key_{key.name}" if is_taken else key.name] = annotation, default
    section: type[PartSettings] = create_model(name, __base__=kind, __doc__=part.__doc__, **fields)
    try:
        section.model_rebuild(force=True)
    except PydanticUserError as error:
        problem = str(error).split(". ")[0]
        raise ConfigError(f"{name} takes an argument of a type that YAML cannot hold: {problem}") from error
    return section


def _annotating(key: inspect.Parameter) -> type:
    """Holds one annotation, so that those of supplied arguments need not resolve."""
    return type("Annotated", (), {"__annotations__": {key.name: key.annotation}})


def import_parts(folder: str | os.PathLike[str]) -> None:
    """Imports each Python file and package in a folder, once."""
    folder = expand_home(folder).resolve()
    if not folder.is_dir():
        raise ConfigError(f"register_path is {folder}, which is not a folder")
    if folder not in _imported:
        sys.path.append(str(folder))  # its files import one another, also later, inside functions
        invalidate_caches()
        for file in _modules_in(folder):
            _import(folder, file)
        _imported[folder] = [each for each in users_parts() if each.part_file and each.part_file.is_relative_to(folder)]
    for section in _imported[folder]:
        _registered[section.part_kind][section.part_name] = section


def users_parts() -> list[type[PartSettings]]:
    return [section for kind in _registered.values() for section in kind.values() if section.part_file]


def is_for_mindformers(folder: Path) -> bool:
    """Whether a folder holds MindFormers' research code, which its YAML files name under the same key."""
    code = b"".join(file.read_bytes() for file in _modules_in(folder))
    return b"mindformers" in code and b"dragon_ms" not in code


def _modules_in(folder: Path) -> list[Path]:
    files = sorted([*folder.glob("*.py"), *folder.glob("*/__init__.py")])
    return [file for file in files if file.is_file() and not file.relative_to(folder).parts[0].startswith(".")]


def _import(folder: Path, file: Path) -> None:
    name = file.relative_to(folder).parts[0].removesuffix(".py")
    if Path(getattr(sys.modules["__main__"], "__file__", "")).resolve() == file.resolve():
        return  # the script that is running
    try:
        spec = find_spec(name) if name.isidentifier() and not (folder / "__init__.py").exists() else None
        if spec and spec.origin and Path(spec.origin).resolve() == file.resolve():
            import_module(name)
        else:  # its name is taken, or it may import relatively
            import_module(f"{_package_of(folder)}.{name}")
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{each.filename}:{each.lineno}" for each in frames if Path(each.filename).is_relative_to(folder)]
        problem = error if isinstance(error, DragonError) else f"cannot be imported: {type(error).__name__}: {error}"
        raise ConfigError(f"{places[-1] if places else file}: {problem}") from error


def _package_of(folder: Path) -> str:
    spec = ModuleSpec(f"parts_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}", None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    return spec.name
