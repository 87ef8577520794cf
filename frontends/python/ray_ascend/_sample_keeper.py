"""The actor that knows where TransferQueue's samples are, and owns their objects.

Each put makes one object, with a row for each sample and a column for each field. The keeper adopts
it, so that it outlasts its producer, and deletes it when the last of its cells has been cleared or
overwritten. It imports neither torch nor TransferQueue, which is why it is not in that package.
"""

import contextlib
import dataclasses
import json
import threading
import time
from collections import defaultdict

from . import _core, _line
from ._store import start_store, with_client
from .errors import Error, ExpiredError

# Objects are adopted together, this often. Their producers' leases last far longer.
_ADOPTION_PERIOD = 0.1

# For each stored column that has some of a field's wanted samples: their places among those, and
# the places of their handles with their rows.
Found = dict[str, tuple[list[int], tuple[list[int], list[int]]]]


@dataclasses.dataclass(eq=False)
class _Object:
    """Only cells refer to it, so its owner is dropped with the last of them."""

    handle: str
    owner: _core.Owner | None
    # The stored column of each field.
    columns: dict[str, str]


class SampleKeeper:
    def __init__(self) -> None:
        # By a field and a sample's index: an object, and a row of it.
        self._cells: dict[str, dict[int, tuple[_Object, int]]] = defaultdict(dict)
        self._unadopted: list[_Object] = []
        self._lock = threading.Lock()

    def serve(self, host: str) -> _line.Address:
        """The other methods are called by a line, since a call by Ray would double a put's time."""
        start_store()
        threading.Thread(target=self._adopt_for_good, daemon=True).start()
        return _line.serve(self, self._lock, host)

    def keep(
        self, handle: str, columns: dict[str, str], samples: list[int], is_first: bool
    ) -> None:
        kept = _Object(handle, None, columns)
        if is_first:
            _adopt([kept])
            if kept.owner is None and "inline" not in json.loads(handle):
                raise ExpiredError(
                    "what was put is not in the store of the process that started TransferQueue. "
                    "Join that process's Ray namespace, or set YR_DS_WORKER_HOST in all processes"
                )
        else:
            self._unadopted.append(kept)
        for field in columns:
            self._cells[field].update((sample, (kept, row)) for row, sample in enumerate(samples))

    def find(self, fields: list[str], samples: list[int]) -> tuple[list[str], dict[str, Found]]:
        """Gives handles, and where each field is. It leaves out the samples that lack it."""
        places: dict[_Object, int] = {}
        found: dict[str, Found] = {field: {} for field in fields}
        for field, columns in found.items():
            for position, cell in enumerate(map(self._cells.get(field, {}).get, samples)):
                if cell is not None:
                    kept, row = cell
                    if (column := kept.columns[field]) not in columns:
                        columns[column] = [], ([], [])
                    positions, (objects, rows) = columns[column]
                    positions.append(position)
                    objects.append(places.setdefault(kept, len(places)))
                    rows.append(row)
        return [kept.handle for kept in places], found

    def samples(self) -> dict[str, list[int]]:
        """Those that have each field."""
        return {field: sorted(cells) for field, cells in self._cells.items() if cells}

    def clear(self, samples: list[int]) -> None:
        for cells in self._cells.values():
            for sample in samples:
                cells.pop(sample, None)

    def clear_all(self) -> None:
        self._cells.clear()
        _adopt(self._unadopted)
        self._unadopted.clear()
        with_client(lambda client: client.flush())

    def _adopt_for_good(self) -> None:
        while True:
            time.sleep(_ADOPTION_PERIOD)
            with self._lock, contextlib.suppress(Error):  # The store may come back.
                _adopt(self._unadopted)
                self._unadopted.clear()


def _adopt(objects: list[_Object]) -> None:
    if objects:
        owners = with_client(lambda client: client.adopt([kept.handle for kept in objects]))
        for kept, owner in zip(objects, owners, strict=True):
            kept.owner = owner
