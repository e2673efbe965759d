"""The first call for a key, at which a card runs each config many times on the caller's arrays."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from refnet._util.instrumentation import sample_size
from refnet.emulator.errors import KernelError, prefixed
from refnet.emulator.frontends.device.operations import on_device
from refnet.emulator.frontends.device.ranges import first_overlap, union
from refnet.emulator.frontends.triton_tuning.runs import Arrays, Buffer, Run
from refnet.emulator.runtime.supervision import supervisor
from refnet.emulator.tools.findings import report

if TYPE_CHECKING:
    from refnet.compiler.triton.autotuning import Candidate

# Normalising an array a second time changes it by up to this many epsilons, and does no harm. A
# value that drifts by even its last bit in each run has gone further than that by the last repeat.
ROUNDING, MAX_REPEATS = 4, 32

# Configs may differ by MARGIN times what rounding their inputs does, as seen in that many runs.
MARGIN, PERTURBED_RUNS = 8, 3

# Each type's epsilon, from the coarsest on, by what shows it in Triton's IR. There is no arithmetic
# in float8, so it counts only where a kernel converts to it.
_EPSILONS = {
    r"fp_to_fp.*->.*f8E5M2": 2**-2,
    r"fp_to_fp.*->.*f8E4M3": 2**-3,
    "bf16": 2**-7,
    "f16|tf32": 2**-10,
    "f32": 2**-23,
}


class Tuning:
    def __init__(self, every_config: bool, arguments: dict[str, Any]) -> None:
        self._every_config, self._arrays = every_config, Arrays(arguments)

    def run(self, candidates: Sequence["Candidate"]) -> Any:
        """Launch the first config, whose results are kept, and compare the others with it."""
        chosen, *others = candidates
        if sample_size() or supervisor.get().first_thread_only:  # The results will not be valid.
            self._prepare(chosen)
            return chosen.launch()

        first = self._run_once(chosen, counts=True)
        kept = self._repeat(chosen, first)
        noise = cache(partial(self._effect_of_rounding, chosen, first))
        try:
            for other in others:
                run = self._run_once(other)
                self._repeat(other, run)
                if not first.faults and not run.faults:
                    self._compare(chosen, first, other, run, noise)
        finally:
            if others:
                self._prepare(chosen)
            self._arrays.restore(kept.results)
        return first.compiled

    def _prepare(self, candidate: "Candidate", earlier: Run | None = None) -> None:
        """Go back to the call's inputs, and call the hooks around an earlier run's results.

        Putting those results in place does what a trial run would, and takes less time.
        """
        self._arrays.restore()
        candidate.benchmark(partial(self._arrays.restore, earlier.results if earlier else {}))

    def _run_once(self, candidate: "Candidate", counts: bool = False) -> Run:
        self._prepare(candidate)
        with self._naming(candidate):
            run = Run(candidate.launch, self._arrays, counts=counts)
        for identity, fault in run.faults.items():
            named = fault._with_prefix(f"with {candidate}") if self._every_config else fault
            report(named, identity)
        return run

    def _naming(self, candidate: "Candidate") -> Any:
        return prefixed(f"with {candidate}") if self._every_config else nullcontext()

    def _repeat(self, candidate: "Candidate", single: Run) -> Run:
        """Report it if trial runs change the result. Gives the run whose results a card leaves."""
        if not first_overlap(single.read, single.written):
            return single
        latest = single
        for runs in range(2, 2 + MAX_REPEATS):
            self._prepare(candidate, earlier := latest)
            latest = Run(candidate.launch, self._arrays)
            changes = {}
            for buffer, once, again in self._pairs(single, latest):
                tolerance = ROUNDING * _epsilon(once.dtype) * _scale(once)
                if (wrong := _differ(once, again, tolerance)).any():
                    i = wrong.argmax()
                    changes[buffer] = (
                        f"element {i} of {buffer.name} is {again[i]!s} after {runs} runs, "
                        f"and {once[i]!s} after one"
                    )
            faults = [fault for key, fault in latest.faults.items() if key not in single.faults]
            if changes or faults:
                self._report_repeat(candidate, single, changes, faults)
                return latest
            if not any(_differ(a, b).any() for _, a, b in self._pairs(earlier, latest)):
                break
        return single

    def _report_repeat(
        self,
        candidate: "Candidate",
        run: Run,
        changes: dict[Buffer, str],
        faults: list[KernelError],
    ) -> None:
        tuner = candidate.autotuner
        reused = [b for b in run.results if (b.within(run.read) & b.within(run.written)).any()]
        blamed = [buffer for buffer in reused if buffer in changes] or reused
        counts = Counter(buffer.name for buffer in blamed)  # Those in a table share one name.
        names = " and ".join(
            name if n == 1 else f"{name} and {n - 1} more like it" for name, n in counts.items()
        )
        listable = {repr(k) for k, value in candidate.arguments.items() if hasattr(value, "dtype")}
        remedy = f"List {names} in reset_to_zero (for an array of zeros) or in restore_value"
        if tuner.user_defined_pre_hook or tuner.user_defined_post_hook:
            remedy = (
                "Your hooks replace those of reset_to_zero and restore_value, "
                f"and must put {names} back"
            )
        elif not listable.issuperset(buffer.name for buffer in blamed):
            remedy = (
                "reset_to_zero and restore_value take only plain tensors, "
                f"so put {names} back with a pre_hook and a post_hook"
            )
        shown = [changes[b] for b in (*blamed, *changes) if b in changes]
        effect = shown[0] if shown else "a later run has a fault"
        message = (
            f"kernel {tuner.base_fn.__name__}: at the first call for each key, @triton.autotune "
            f"runs it many times on a GPU, and each run reads what the last one left in {names}. "
            f"Here {effect}. {remedy}"
        )
        error = KernelError("\n".join([message, *map(str, faults[:1])]))
        named = error._with_prefix(f"with {candidate}") if self._every_config else error
        report(named, ("autotune", tuner.base_fn.__qualname__, names))

    def _compare(self, chosen: "Candidate", a: Run, other: "Candidate", b: Run, noise: Any) -> None:
        epsilon, name = max(map(_coarsest_epsilon, (a, b))), chosen.autotuner.base_fn.__name__
        for buffer, x, y in self._pairs(a, b):
            by_a, by_b = buffer.within(a.written), buffer.within(b.written)
            wrong = _differ(x, y) & (by_a != by_b)
            if buffer.is_typed and not wrong.any():
                tolerance = np.sqrt(epsilon) * _scale(x) if _epsilon(x.dtype) else 0
                if _differ(x, y, tolerance).any():
                    wrong = _differ(x, y, tolerance + MARGIN * noise().get(buffer, 0))
            if wrong.any():
                i = wrong.argmax()
                ours, theirs = (
                    str(values[i]) if by[i] else "not written"
                    for values, by in ((x, by_a), (y, by_b))
                )
                error = KernelError(
                    f"kernel {name}: two configs disagree on {wrong.sum():,} of the {x.size:,} "
                    f"elements of {buffer.name}, and a GPU may choose either. Element {i} is\n"
                    f"  {ours} with {chosen}\n  {theirs} with {other}"
                )
                report(error, ("configs", name, buffer.name, str(other)))

    def _effect_of_rounding(self, candidate: "Candidate", run: Run) -> dict[Buffer, float]:
        """For each output, the most that it moves when every input is off by a rounding error.

        Where a sum cancels, this is large beside the sum. It is the idea of Monte Carlo arithmetic.
        """
        random, effects = np.random.default_rng(0), dict.fromkeys(run.results, 0.0)
        epsilon = min(_coarsest_epsilon(run), _EPSILONS["bf16"])
        for _ in range(PERTURBED_RUNS):
            self._prepare(candidate)
            with on_device(), np.errstate(all="ignore"):
                for buffer in self._arrays.save(run.read):
                    if buffer.is_typed and _epsilon(buffer.data.dtype):
                        errors = random.choice([-epsilon, epsilon], buffer.data.size)
                        buffer.data[:] = buffer.data.astype(float) * (1 + errors)
            for buffer, x, y in self._pairs(run, Run(candidate.launch, self._arrays)):
                with np.errstate(all="ignore"):
                    moved = abs(x.astype(float) - y.astype(float))
                    # A huge value, such as a mask's, moves far. That excuses no other element.
                    is_sensitive = MARGIN * moved > np.sqrt(epsilon) * abs(x.astype(float))
                largest = moved.max(initial=0, where=np.isfinite(moved) & is_sensitive)
                effects[buffer] = max(effects.get(buffer, 0), largest)
        return effects

    def _pairs(self, a: Run, b: Run) -> list[tuple[Buffer, np.ndarray, np.ndarray]]:
        """Both runs' values of each buffer that either wrote. What neither wrote is made 0."""
        written, pairs = union([a.written, b.written]), []
        for buffer in a.results | b.results:
            x, y = (self._arrays.values_in(run.results, buffer).copy() for run in (a, b))
            unwritten = ~buffer.within(written)
            x[unwritten] = y[unwritten] = 0
            pairs.append((buffer, x, y))
        return pairs


def _epsilon(dtype: np.dtype) -> float:
    """The gap between 1 and the next number, or 0 for a type that does not round."""
    import ml_dtypes  # which takes a second, so a program with no autotuning is spared it

    return float(ml_dtypes.finfo(dtype).eps) if "float" in dtype.name else 0.0


def _coarsest_epsilon(run: Run) -> float:
    """Of the floating-point types that the kernel uses, whether in memory or in registers."""
    code = re.sub(r'"[^"\n]*"|[%@][\w.]+', "", run.compiled.asm["ttir"])  # without the user's names
    return next((eps for name, eps in _EPSILONS.items() if re.search(name, code)), 2**-52)


def _scale(values: np.ndarray) -> np.ndarray:
    """Each value's size plus a typical one, since a value near 0 may be a sum of larger ones."""
    with np.errstate(invalid="ignore"):
        sizes = np.nan_to_num(abs(values.astype(float)), posinf=0)
    return sizes + (np.median(sizes[sizes > 0]) if sizes.any() else 0)


def _differ(x: np.ndarray, y: np.ndarray, tolerance: Any = 0) -> np.ndarray:
    """A mask of the elements that are further apart than the tolerance. NaN equals NaN."""
    with np.errstate(all="ignore"):
        is_near = abs(x.astype(float) - y.astype(float)) < tolerance
        return ~((x == y) | is_near | ((x != x) & (y != y)))
