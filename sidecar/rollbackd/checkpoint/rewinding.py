"""Plans a restore over live state: what is rewound, what is preserved, and that what goes is safe in the store."""

from collections.abc import Sequence

from rollbackd.checkpoint.blobs import BlobReader
from rollbackd.checkpoint.capture import Capture
from rollbackd.checkpoint.errors import Damaged, StateError
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.plan import Plan, plan_restore, preserved, rewound
from rollbackd.checkpoint.tree import Entry, Tree, read_tree
from rollbackd.checkpoint.verify import Verifier
from rollbackd.checkpoint.volume import Volume
from rollbackd.journal.history import History


class PreservedDamaged(Damaged):
    """The checkpoint with the newest preserved files is damaged, which says nothing of the one being restored."""

    def __init__(self, number: int, damage: Damaged) -> None:
        super().__init__(str(damage))
        self.number = number


class Rewind:
    def __init__(self, history: History, current: Capture, pieces: Pieces, reader: BlobReader) -> None:
        self._history, self._current, self._pieces, self._reader = history, current, pieces, reader
        self._paths = current.tree.scope.paths

    def plans(self, number: int, volumes: Sequence[Volume], uid: int) -> list[Plan]:
        target = read_tree(self._reader, self._history.checkpoints[number].sha256, self._paths)
        if not set(target.scope.paths) & set(self._paths):
            raise StateError(
                f"checkpoint {number} holds {', '.join(target.scope.paths)}, and the state is "
                f"{', '.join(self._paths)}. Use the same paths, or copy it out with 'rollbackd restore --to'."
            )
        plans = []
        for volume in volumes:
            wanted = rewound(target, self._current.tree, volume)
            if volume.was_empty or self._current.looks[volume].empty:
                wanted = self._with_preserved(wanted, target, volume)
            plans.append(plan_restore(volume, self._current, target, wanted, uid))
        return plans

    def check_undo(self, plans: list[Plan]) -> None:
        """Reads back what the plans discard, because the store may have lost it since we uploaded it."""
        read_tree(self._reader, self._current.sha256)
        verifier, files = Verifier(self._pieces, self._reader), self._current.files
        patched = self._reader.leaves(entry.blob for plan in plans for entry in plan.patch.values())
        verifier.intact.update(digest for digests in patched.values() for digest in digests)
        discarded = (path for plan in plans for path in (*plan.remove, *plan.patch) if path in files)
        verifier.check_blobs(files[path][1].blob for path in discarded)

    def _with_preserved(self, wanted: dict[str, Entry], target: Tree, volume: Volume) -> dict[str, Entry]:
        """Adds the newest stored copies, for a volume that has none of its own."""
        history = self._history
        if not (target.scope.preserve or self._current.tree.scope.preserve):
            return wanted
        usable = (c for c in reversed(history.checkpoints.values()) if c.files and not c.aside)
        newest = next((c for c in usable if c.number not in history.damaged), None)
        if newest is None:
            return wanted | preserved(target, self._current.tree, volume)
        try:
            tree = read_tree(self._reader, newest.sha256, self._paths)
            copies = preserved(tree, self._current.tree, volume) | preserved(tree, target, volume)
            Verifier(self._pieces, self._reader).check_blobs(e.blob for e in copies.values() if e.type == "file")
        except Damaged as damage:
            raise PreservedDamaged(newest.number, damage) from None
        return copies | wanted
