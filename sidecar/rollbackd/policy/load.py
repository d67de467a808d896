"""Reads a policy from a resource, a file and the environment, and says what is wrong with one."""

import difflib
import os
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import SettingsError

from rollbackd.errors import UsageError
from rollbackd.policy.model import Policy, Settings

MAX_FILE_SIZE = 1 << 20
_EXPECTED = {"tuple_type": "must be a list, such as [a, b]", "model_type": "must be a mapping of settings"}


def parse_policy(spec: object, source: str) -> Policy:
    """Checks a `spec` alone, with no regard to the environment. `source` names it in errors."""
    try:
        return Policy.model_validate(_without_nulls(spec))
    except ValidationError as error:
        raise _explained(error, source) from None
    except RecursionError:
        raise UsageError(f"{source}: the policy contains itself. Remove the YAML alias.") from None


def load_policy(config: Path | None) -> Policy:
    """The defaults, overridden by the file, overridden by `ROLLBACKD_*`."""
    from_file = _read(config) if config else Policy()
    try:
        return Settings(**from_file.model_dump(by_alias=False, exclude_unset=True))
    except ValidationError as error:
        raise _explained(error, "the ROLLBACKD_* variables") from None
    except SettingsError as error:
        raise UsageError(
            f"the ROLLBACKD_* variables: {error}. Name one setting, as in ROLLBACKD_STORE__URL, "
            """and write a list as JSON, as in ROLLBACKD_STATE__EXCLUDE='["cache/"]'."""
        ) from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read(path: Path) -> Policy:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise UsageError(f"{path} is over 1 MiB, the limit for a policy. Check the path given to --config.")
        documents = [document for document in yaml.load_all(data, _Loader) if document is not None]
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path given to --config.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Indent with spaces, and put quotes round a pattern that begins with * or !."
        raise UsageError(f"{path}{line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}. Save it as UTF-8 text.") from None
    return _anchored(parse_policy(_spec(documents, path), str(path)), path)


def _spec(documents: list[Any], path: Path) -> object:
    ours = [d for d in documents if not isinstance(d, dict) or d.get("kind", "RollbackPolicy") == "RollbackPolicy"]
    if not documents:
        return {}
    if not ours:
        raise UsageError(f"{path} has kind {documents[0]['kind']!r}. Give --config a file of kind RollbackPolicy.")
    if len(ours) > 1:
        raise UsageError(f"{path} holds {len(ours)} policies. Give --config a file with one RollbackPolicy.")
    [document] = ours
    if not isinstance(document, dict) or not document.keys() & {"kind", "spec"}:
        return document
    if misplaced := document.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        raise UsageError(f"{path}: {min(map(str, misplaced))} is outside spec. Indent it under spec, or remove it.")
    return document.get("spec") or {}


def _anchored(policy: Policy, path: Path) -> Policy:
    """Makes a file's paths relative to the file, so that it means the same from any directory."""
    spec, folder = policy.model_dump(exclude_unset=True), path.absolute().parent
    if policy.state.paths:
        spec["state"]["paths"] = [str(folder / os.path.expanduser(given)) for given in policy.state.paths]
    if policy.store.url and ":" not in policy.store.url:
        spec["store"]["url"] = str(folder / os.path.expanduser(policy.store.url))
    return parse_policy(spec, str(path))


def _without_nulls(value: object) -> object:
    """A key with nothing after it, as when its lines are commented out, means the default."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _explained(error: ValidationError, source: str) -> UsageError:
    return UsageError(f"{source}: " + "; ".join(_problem(detail) for detail in error.errors()[:5]))


def _problem(detail: ErrorDetails) -> str:
    field = ".".join(map(str, detail["loc"])) or "the policy"
    if detail["type"] == "extra_forbidden":
        known = _fields(detail["loc"][:-1])
        close = difflib.get_close_matches(str(detail["loc"][-1]), known, n=1)
        advice = f"did you mean {close[0]}?" if close else f"remove it, or use one of {', '.join(known)}"
        return f"{field} is not a setting; {advice}"
    if detail["type"] in _EXPECTED:
        return f"{field} {_EXPECTED[detail['type']]}"
    return f"{field}: {detail['msg'].removeprefix('Value error, ')}"


def _fields(location: tuple[int | str, ...]) -> list[str]:
    model: Any = Policy
    for part in location:
        if isinstance(part, str):
            model = next(f.annotation for name, f in model.model_fields.items() if part in (name, f.alias))
            model = getattr(model, "__args__", [model])[0]  # the X of `X | None` and `tuple[X, ...]`
    assert issubclass(model, BaseModel)
    return [field.alias or name for name, field in model.model_fields.items()]
