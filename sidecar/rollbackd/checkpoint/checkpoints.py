"""An agent's state and its journal, kept in step: each capture is committed, and each restore recorded."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rollbackd.checkpoint.blobs import BlobReader
from rollbackd.checkpoint.capture import Capture, Capturer
from rollbackd.checkpoint.errors import CheckpointDamaged, Damaged, StateError
from rollbackd.checkpoint.pieces import Pieces
from rollbackd.checkpoint.restore import carry_out
from rollbackd.checkpoint.rewinding import PreservedDamaged, Rewind
from rollbackd.checkpoint.state import State
from rollbackd.checkpoint.threads import Progress, no_progress
from rollbackd.checkpoint.tree import Tree, read_tree
from rollbackd.checkpoint.verify import Verifier
from rollbackd.checkpoint.volume import Volume
from rollbackd.checkpoint.walk import is_empty
from rollbackd.journal.history import History
from rollbackd.journal.records import Checkpoint, Damage, Restore, Unchanged
from rollbackd.journal.writer import Journal
from rollbackd.protocol.calls import Kind

T = TypeVar("T")
log = logging.getLogger(__name__)


class Checkpoints:
    """For one thread at a time."""

    def __init__(
        self,
        journal: Journal,
        state: State,
        revision: str,
        scratch: Path | None,
        progress: Progress = no_progress,
        pieces: Pieces | None = None,
    ) -> None:
        self.journal, self.state, self.revision = journal, state, revision
        self.at_head_since: float | None = None
        """When the files were last known to equal head."""
        self._progress = progress
        self._pieces = pieces or Pieces(journal.store)
        self._capturer = Capturer(state, self._pieces, scratch, progress)

    @property
    def half_restored(self) -> bool:
        return any(volume.half_restored for volume in self.state.volumes)

    def capture(self, reread: bool = False) -> Capture:
        self._pieces.learn(self.journal.history)
        if self._record_damaged_packs() or reread:
            self._capturer.forget()
        return self._capturer.capture()

    def save(self, kind: Kind, label: str | None = None, reread: bool = False) -> Checkpoint | None:
        """Returns head. A `periodic` or `final` save of unchanged state makes no new checkpoint."""
        if self.half_restored:
            raise StateError("the state is half restored. Finish that with 'rollbackd resume' or 'rollbackd run'.")
        return self.commit(self.capture(reread), kind, label)

    def commit(self, capture: Capture, kind: Kind, label: str | None = None, aside: bool = False) -> Checkpoint | None:
        history = self.journal.history
        head = history.checkpoints.get(history.head or 0)
        unchanged = capture.sha256 == head.sha256 if head else capture.file_count == 0
        volumes = {} if aside else self._ids([volume for volume, look in capture.looks.items() if not look.empty])

        def record(history: History) -> Checkpoint:
            return Checkpoint(
                time=capture.ended,
                number=history.newest + 1,
                sha256=capture.sha256,
                parent=history.head,
                kind=kind,
                consistency=capture.consistency,
                revision=self.revision,
                label=label,
                since=capture.ended if unchanged else self.at_head_since or (head.time if head else capture.began),
                files=capture.file_count,
                size=capture.size,
                packs=tuple(self._pieces.uncommitted),
                volumes=volumes,
                aside=aside,
            )

        if unchanged and kind in ("periodic", "final", "adopted"):
            self._commit_unchanged(volumes if head else {})
            saved = head
        else:
            saved = self.journal.append_from(record)
            self._pieces.uncommitted.clear()
        if not aside:
            self.at_head_since = capture.began
        return saved

    def tree(self, number: int) -> Tree:
        sha256 = self.journal.history.checkpoints[number].sha256
        return self._mended(number, lambda: read_tree(BlobReader(self._pieces), sha256, self.state.scope.paths))

    def verify(self, number: int) -> None:
        sha256 = self.journal.history.checkpoints[number].sha256
        self._mended(number, lambda: Verifier(self._pieces).check(sha256))

    def restore(self, number: int, volumes: Sequence[Volume] | None = None) -> None:
        """The agent must be stopped. Whatever this would overwrite is in the store first."""
        volumes = volumes or self.state.volumes
        self._mended(number, lambda: self._restore(number, volumes))
        filled = [volume for volume in volumes if not is_empty(volume, self.state.scope)]
        others = {volume.path for volume in self.state.volumes if volume not in volumes}
        kept = {path: known for path, known in self.journal.history.volumes.items() if path in others}
        self.journal.append(Restore(checkpoint=number, volumes=kept | self._ids(filled)))
        self.at_head_since = time.time()
        for volume in volumes:
            if volume in filled:
                volume.unmark()
            else:
                volume.remove_own_folder()

    def _restore(self, number: int, volumes: Sequence[Volume]) -> None:
        history, current, reader = self.journal.history, self.capture(), BlobReader(self._pieces)
        overwrites = not self.half_restored and not all(current.looks[volume].empty for volume in volumes)
        known = {history.checkpoints[known].sha256 for known in (history.head, history.newest) if known}
        if overwrites and current.sha256 not in known:
            self.commit(current, "failed", aside=True)
        self._commit_unchanged({})
        rewind = Rewind(history, current, self._pieces, reader)
        plans = rewind.plans(number, volumes, os.geteuid())
        if overwrites:
            rewind.check_undo(plans)
        carry_out(plans, current, self._pieces, reader, self._progress)

    def _mended(self, number: int, read: Callable[[], T]) -> T:
        """Each time that `read` meets new damage, stores again what the disk still has, and tries again."""
        self._pieces.learn(self.journal.history)
        while True:
            try:
                return read()
            except PreservedDamaged as damage:
                if not self._mend():
                    log.error(
                        "checkpoint %d is damaged (%s), so preserved files come from an older one",
                        damage.number,
                        damage,
                    )
                    self._record_damaged(damage.number, damage)
            except Damaged as damage:
                if not self._mend():
                    self._record_damaged(number, damage)
                    raise CheckpointDamaged(number, damage) from None

    def _mend(self) -> bool:
        if not self._record_damaged_packs():
            return False
        self.capture(reread=True)
        self._commit_unchanged({})
        return True

    def _record_damaged_packs(self) -> bool:
        found = sorted(self._pieces.damaged.keys() - self.journal.history.damaged_packs)
        if found:
            detail = "; ".join(f"packs/{name} {self._pieces.damaged[name]}" for name in found[:3])
            log.error("the store is damaged: %s. What is still on disk will be stored again.", detail)
            self.journal.append(Damage(packs=tuple(found), checkpoint=None, detail=detail))
        return bool(found)

    def _record_damaged(self, number: int, damage: Damaged) -> None:
        if number not in self.journal.history.damaged:
            self.journal.append(Damage(packs=(), checkpoint=number, detail=str(damage)))

    def _commit_unchanged(self, volumes: dict[str, str]) -> None:
        if self.journal.history.head is None:
            return
        if self._pieces.uncommitted or volumes.items() - self.journal.history.volumes.items():
            self.journal.append(Unchanged(packs=tuple(self._pieces.uncommitted), volumes=volumes))
            self._pieces.uncommitted.clear()

    def _ids(self, volumes: Sequence[Volume]) -> dict[str, str]:
        ids = {}
        for volume in volumes:
            with suppress(OSError, StateError):  # a full or read-only volume can still be checkpointed
                ids[volume.path] = volume.ensure_id()
        return ids
