"""Decides which module an import gets: an isolated one's stand-in, and never an impostor."""

import os
import sys

from . import plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec


class Finder:
    runner_has_started = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name == "_pytest":
            self._join_pytest()
        if any((name + ".").startswith(module + ".") for module in plan.isolate):
            from . import isolation

            return isolation.spec_for(name)
        if any(module.startswith(name + ".") for module in plan.isolate):
            from importlib.machinery import ModuleSpec

            return self._find(name, path) or ModuleSpec(name, None, is_package=True)
        if path is None and name in plan.added_modules:
            spec = self._find(name, None)
            if spec and spec.origin and plan.is_in(spec.origin, plan.added):
                return self._unless_impostor(spec, spec.origin)
        return None

    def _join_pytest(self) -> None:
        plugins = os.environ.get("PYTEST_PLUGINS", "").split(",")
        if plan.PACKAGE not in plugins:
            os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, [*plugins, plan.PACKAGE]))

    def _find(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        for later in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = later.find_spec(name, path) if hasattr(later, "find_spec") else None
            if spec:
                return spec
        return None

    def _unless_impostor(self, spec: "ModuleSpec", file: str) -> "ModuleSpec":
        """A new module, say `pytest.py`, hides one of the same name only from the agent's code."""
        asker = importer()
        if plan.is_written(asker):
            return spec
        others = [entry for entry in sys.path if not _offers_added(entry, spec.name)]
        other = self._find(spec.name, others)
        if other and other.origin and other.origin != file:
            return other
        is_library = not (plan.is_work(asker) or plan.is_in(asker, plan.hidden))
        if is_library and not self.runner_has_started and _is_within_pytests_start():
            raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
        return spec


def _offers_added(folder: str, name: str) -> bool:
    start = os.path.abspath(os.path.join(folder, name))
    return any(path.startswith((start + ".", start + "/__init__.")) for path in plan.added)


def _is_within_pytests_start() -> bool:
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        is_pytests = frame.f_globals.get("__name__", "").startswith(("_pytest", "pytest"))
        if is_pytests and frame.f_code.co_name in ("<module>", "_prepareconfig"):
            return True
    return False


def importer() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        (plan.PACKAGE, "importlib", "_frozen_importlib")
    ):
        frame = frame.f_back
    return frame.f_code.co_filename


finder = Finder()
