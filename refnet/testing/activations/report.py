"""The result of `check_activations`, as a table by layer."""

from dataclasses import dataclass

from refnet._util.tables import Table
from refnet.core.names import a_few
from refnet.testing.activations.verdict import LayerResult
from refnet.testing.verdicts.comparison import Verdict
from refnet.testing.verdicts.report import TableReport

_HEADINGS = ("layer", "result", "error", "allowed", "worst element")


@dataclass(frozen=True, repr=False)
class ActivationReport(TableReport):
    """A row for each output that was judged, in the order in which the model made them."""

    title: str
    layers: tuple[LayerResult, ...]
    notes: tuple[str, ...] = ()

    @property
    def first_wrong(self) -> str | None:
        """The name of the innermost, earliest child whose output is wrong, or None.

        It is "" if that name was given for the model's own output, so test it with `is None`.
        """
        return next((layer.name for layer in self.layers if layer.verdict is Verdict.FAILED), None)

    def _verdicts(self) -> set[Verdict]:
        return {layer.verdict for layer in self.layers}

    def _table(self) -> Table:
        rows = [
            (r.label, r.verdict, f"{r.error:.1e}", f"{r.allowed:.1e}", f"{r.worst.ratio:.2g}")
            for r in self.layers
        ]
        notes = list(self.notes)
        doubtful = [r for r in self.layers if r.verdict is Verdict.INCONCLUSIVE]
        for doubt in dict.fromkeys(r.doubt for r in doubtful):
            labels = [r.label for r in doubtful if r.doubt == doubt]
            subject = "Each" if len(labels) > 1 else "It"
            notes.append(f"Inconclusive: {a_few(labels)}. {subject} {doubt}.")
        if wrong := next((r for r in self.layers if r.verdict is Verdict.FAILED), None):
            notes.append(
                f"First wrong: {wrong.label}, with an error of {wrong.error:.1e} where "
                f"{wrong.allowed:.1e} is allowed."
            )
            notes.append(f"Its worst element: {wrong.worst}.")
            if wrong.unseen:
                notes.append(f"The fault may also lie in {a_few(wrong.unseen)}, just before it.")
        return Table(f"{self.title}: {self.verdict}", _HEADINGS, rows, notes)
