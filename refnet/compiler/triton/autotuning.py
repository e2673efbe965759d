"""`@triton.autotune` with no GPU to time the configs on.

Triton still makes the key and prunes the configs. Where it would benchmark them, the first that
fits is chosen, and the launch goes to the driver's `tune`, which checks what the benchmarks would
have done to the arrays.
"""

import copy
import math
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from triton import Config
from triton.compiler.compiler import CompiledKernel
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources, PTXASError

from refnet.compiler.patching import Function

# For each autotuner and device, the configs that it has chosen. Its own `cache` is for real GPUs.
_chosen: WeakKeyDictionary[Autotuner, dict[str, dict[Any, Config]]] = WeakKeyDictionary()


@dataclass
class Candidate:
    """One config, with the arguments of the first call for a key."""

    autotuner: Autotuner
    config: Config
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.config.all_kwargs().items())

    @property
    def arguments(self) -> dict[str, Any]:
        by_position = dict(zip(self.autotuner.arg_names, self.args, strict=False))
        return by_position | self.keywords | self.config.all_kwargs()

    def launch(self, **overrides: Any) -> CompiledKernel:
        keywords = self.keywords | overrides
        return self.autotuner.fn.run(*self.args, **keywords, **self.config.all_kwargs())

    def fits(self) -> bool:
        """These are the errors for which Triton passes over a config."""
        self._call_configs_hook()  # It may set a tensor descriptor's block shape.
        try:
            self.launch(warmup=True)._init_handles()
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            return False
        return True

    def benchmark(self, trial: Callable[[], object]) -> None:
        """All that Triton does before the launch that counts, with `trial` for the timed runs.

        A hook of the user's replaces the default one, which is written out here since Triton's own
        takes only PyTorch's tensors.
        """
        tuner, arguments = self.autotuner, self.arguments
        saved: list[tuple[Any, Any]] = []

        def arrays(names: list[str]) -> list[Any]:
            pointers = (driver.active.pointer(name, arguments[name]) for name in names)
            return [pointer.array for pointer in pointers if pointer]

        def pre_hook(**options: bool) -> None:
            if tuner.user_defined_pre_hook:
                return tuner.pre_hook(arguments, **options)
            for array in arrays(tuner.reset_to_zero):
                array[...] = 0
            if not options:
                saved.extend((array, array.copy()) for array in arrays(tuner.restore_value))

        self._call_configs_hook()
        pre_hook()
        trial()
        if tuner.user_defined_post_hook:
            tuner.post_hook(arguments, exception=None)
        else:
            for array, values in saved:
                if array.flags.writeable:
                    array[...] = values
        pre_hook(reset_only=True)
        self._call_configs_hook()

    def _call_configs_hook(self) -> None:
        if self.config.pre_hook:
            self.config.pre_hook(self.arguments)


def run(original: Function, autotuner: Autotuner, /, *args: Any, **keywords: Any) -> CompiledKernel:
    """Stands for `Autotuner.run`."""
    device = driver.active
    known = _chosen.setdefault(autotuner, {}).setdefault(
        f"emulated {device.arch}, every config: {device.every_config}", {}
    )
    fitting: list[Candidate] = []
    tuning = None

    def rank(*args: Any, config: Config, **keywords: Any) -> list[float]:
        """Triton calls this for each config that it would time, and takes the first of the best."""
        nonlocal tuning
        candidate = Candidate(autotuner, config, args, keywords)
        tuning = tuning or device.tune(candidate.arguments)
        if (fitting and not device.every_config) or not candidate.fits():
            return [math.inf]
        fitting.append(candidate)
        return [0.0]

    def launch(*args: Any, **keywords: Any) -> CompiledKernel:
        if tuning and fitting and not keywords.get("warmup"):
            return tuning.run(fitting)
        return autotuner.fn.run(*args, **keywords)

    new: dict[Any, Config] = {}
    ours = copy.copy(autotuner)
    ours.cache, ours.cache_results, ours._bench = ChainMap(new, known), False, rank
    ours.fn = SimpleNamespace(run=launch, fn=autotuner.fn)
    ours.pre_hook = lambda arguments, reset_only: None  # `Candidate.benchmark` calls the real one.
    compiled = original(ours, *args, **keywords)
    if not keywords.get("warmup"):
        known.update(new)  # A call that raised an error is checked again when it is repeated.
    autotuner.best_config = ours.best_config  # for programs that print it
    return compiled
