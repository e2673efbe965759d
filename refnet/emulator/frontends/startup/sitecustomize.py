"""Runs as Python starts, since `refnet run` puts this folder on PYTHONPATH.

So the program is run by Python itself, and the processes that it starts are covered too. Each
installs the emulator only once it imports a package that launches kernels.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys

_PACKAGE = os.path.abspath(os.path.join(os.path.dirname(__file__), "..", "..", ".."))
_settings = json.loads(os.environ.get("REFNET_RUN", "{}"))


def _install() -> None:
    settings = _settings.copy()
    _settings.clear()  # The imports below call this function again, which must then do nothing.
    if not settings:
        return
    sys.path.append(os.path.dirname(_PACKAGE))  # refnet may have been run from a checkout
    from refnet._util.instrumentation import process_findings, process_profiles
    from refnet.emulator.frontends.installation import install
    from refnet.emulator.tools.findings import Findings
    from refnet.emulator.tools.profiler import Profile

    sys.path.pop()
    install(max_instructions=settings["max_instructions"], every_config=settings["every_config"])
    if settings["findings"]:

        def write_down(identity: object, error: Exception) -> None:
            """`refnet run` lists the findings of all the program's processes at the end."""
            with open(settings["findings"], "a") as file:
                file.write(json.dumps([repr(identity), str(error)]) + "\n")

        process_findings.append(Findings(on_finding=write_down))
    if settings["profile"]:
        process_profiles.append(counts := Profile(sample=settings["profile"]["sample"]))

        @atexit.register
        def report() -> None:
            text = repr(counts)
            if counts.launches:
                text += f"\n\n{counts.speed_of_light(settings['profile']['card'])}"
            # With --keep-going the program is a child of `refnet run`, which it otherwise replaces.
            if (os.getppid() if settings["findings"] else os.getpid()) == settings["pid"]:
                print(text)
            elif counts.launches:  # A child's standard output may be read by its parent.
                print(text, file=sys.stderr)


def _turn_tritons_interpreter_off() -> None:
    """Triton reads this setting as it is imported, and `_install` runs only after that import."""
    sys.modules["triton.knobs"].runtime.interpret = False


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first file of this name, and the system may have one of its own."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_run_the_hidden_sitecustomize()
if _settings.get("prefix") == sys.prefix:  # Another environment may lack what refnet needs.
    # By its path, since an import would load all of refnet.
    _hooks = runpy.run_path(os.path.join(_PACKAGE, "_util", "import_hooks.py"))
    _when_imported = _hooks["when_imported"]
    for _name in ("numba", "triton", "torch", "refnet"):
        _when_imported(_name, _install)
    _when_imported("triton.knobs", _turn_tritons_interpreter_off)
