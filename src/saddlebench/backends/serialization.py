"""Serializes jobs for processes that may not have access to the user's code or files."""

import functools
import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, invalidate_caches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cloudpickle

from saddlebench.contract.options import get_options
from saddlebench.engines.job import Job
from saddlebench.engines.simulation import SEMANTICS
from saddlebench.errors import InputError
from saddlebench.plugins.source_digest import compute_source_digests, find_module_file, is_user_module


def pickle_by_value(value: object, placeholders: dict[int, object] | None = None) -> bytes:
    """Pickles `value` with user modules by value, because their files may change after a cell's key is computed."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> object:
            return (placeholders or {}).get(id(obj))

        def reducer_override(self, obj: Any) -> Any:
            """Pickles `cached_property` and `lru_cache` wrappers by value, which cloudpickle does not support."""
            if isinstance(obj, functools.cached_property):
                return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
            if isinstance(obj, functools._lru_cache_wrapper) and is_user_module(obj.__module__):
                return _wrap_with_cache, (obj.__wrapped__, obj.cache_parameters())
            return super().reducer_override(obj)

    registered = cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    for name, module in list(sys.modules.items()):
        is_user_code = name not in registered and _is_loaded_user_module(
            name, str(getattr(module, "__dict__", {}).get("__file__"))
        )
        if is_user_code and getattr(module, "__name__", None) in sys.modules:
            cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        Pickler(buffer).dump(value)
        return buffer.getvalue()
    finally:
        for name in cloudpickle.list_registry_pickle_by_value() - registered:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


@functools.cache
def _is_loaded_user_module(name: str, file_name: str) -> bool:
    """Without the cache, checking the thousands of loaded modules would take longer than a short batch."""
    return is_user_module(name)


def _wrap_with_cache(function: Any, parameters: Any) -> Any:
    return functools.lru_cache(**parameters)(function)


def _unpickle_value(content: bytes, placeholders: dict[object, object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: object) -> object:
            return placeholders[name]

    return Unpickler(io.BytesIO(content)).load()


class SerializedJob(NamedTuple):
    content: bytes
    task: bytes
    """The pickled task. Stored separately because it may contain a dataset that many jobs share."""
    files: dict[str, bytes]
    """Contents of data files and of user modules that may be imported lazily, keyed by relative path."""
    versions: dict[str, object]
    """The `SEMANTICS` version and the digests of the installed modules, which the receiver must match."""

    @classmethod
    def from_job(cls, value: object, job: Job, *, is_remote: bool) -> SerializedJob:
        """Serializes `value`, which is or contains `job`.

        If `is_remote` is True, includes the files and source digests that a process on another machine needs.
        """
        files, placeholders, versions = {}, dict[int, object](), dict[str, object](semantics=SEMANTICS)
        plugins = [job.algorithm, job.task] if is_remote else []
        for plugin in plugins:
            for option, path in get_options(plugin).items():
                if isinstance(path, Path):
                    name = placeholders[id(path)] = f"data-{len(placeholders)}-{option}/{path.name}"
                    files[name] = path.read_bytes()
            base_modules = [base.__module__ for base in type(plugin).__mro__]
            for module, digest in compute_source_digests(base_modules, type(plugin).__module__).items():
                if (file := find_module_file(module)) and is_user_module(module):
                    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
                    files[Path("code", *package.split("."), file.name).as_posix()] = file.read_bytes()
                else:
                    versions[module] = digest
        content = pickle_by_value(value, placeholders | {id(job.task): "task"})
        return cls(content, pickle_by_value(job.task, placeholders), files, versions)

    @contextmanager
    def deserialize_job(self) -> Iterator[Any]:
        """Yields the deserialized value, with its files extracted to a temporary directory.

        Raises:
            InputError: The version of saddlebench or of an installed plugin differs from the sender's.
        """
        modules = [module for module in self.versions if module != "semantics"]
        for module_name in modules:
            with suppress(ImportError):
                import_module(module_name)
        local_versions: dict[str, object] = {"semantics": SEMANTICS}
        for module_name in modules:
            local_versions |= compute_source_digests([module_name], module_name)
        if not self.versions.items() <= local_versions.items():
            raise InputError("a node has another version of saddlebench, or of an installed plugin")
        with TemporaryDirectory() as directory:
            paths: dict[object, Any] = {name: Path(directory, name) for name in self.files}
            for name, content in self.files.items():
                paths[name].parent.mkdir(parents=True, exist_ok=True)
                paths[name].write_bytes(content)
            code_directory = str(Path(directory, "code"))
            sys.path.insert(0, code_directory)
            invalidate_caches()
            try:
                yield _unpickle_value(self.content, paths | {"task": _unpickle_value(self.task, paths)})
            finally:
                sys.path.remove(code_directory)
                for name, module in list(sys.modules.items()):
                    if (getattr(module, "__dict__", {}).get("__file__") or "").startswith(code_directory):
                        del sys.modules[name]
