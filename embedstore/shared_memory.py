"""Pass objects between two processes, with the data of their arrays in shared memory.

The memory is a file without a name, so only the two processes can read it, and the system frees it
when they exit, however they exit. It is written with `pwritev`, which reports a lack of space as an
error where a mapping would raise SIGBUS. An object that does not fit goes through the socket.
"""

import mmap
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

SLOT_BYTES = 8 << 20
_SHARED_DIRECTORY = "/dev/shm"
_MIN_SHARED_ARRAY_BYTES = 4096  # a smaller array is copied, so that keeping it keeps no slot
_ALIGNMENT_BYTES = 16
_MAX_WRITE_BUFFERS = 1024  # IOV_MAX
_MAX_RESIDENT_FREE_SLOTS = 8


class PackedObject(NamedTuple):
    """A serialized object, and the byte ranges of its large arrays in each slot that it uses."""

    data: bytes
    byte_ranges: dict[int, list[tuple[int, int]]]


@dataclass
class _SlotContent:
    slot: int
    byte_count: int = 0
    buffers: list[memoryview | bytes] = field(default_factory=list)  # arrays and padding
    byte_ranges: list[tuple[int, int]] = field(default_factory=list)

    def has_space(self, data: memoryview) -> bool:
        fits_one_write = len(self.buffers) + 2 <= _MAX_WRITE_BUFFERS
        return fits_one_write and self.byte_count + len(data) <= SLOT_BYTES

    def append_array(self, data: memoryview) -> None:
        padding = bytes(-len(data) % _ALIGNMENT_BYTES)
        self.byte_ranges.append((self.byte_count, self.byte_count + len(data)))
        self.buffers += (data, padding)
        self.byte_count += len(data) + len(padding)


class SharedFile:
    """One process's access to a file of slots. A `descriptor` of -1 means no shared memory."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mappings: dict[int, mmap.mmap] = {}

    def pack_object(self, value: object, acquire_slot: Callable[[], int | None]) -> PackedObject:
        """Serialize `value`, and write its large arrays to the slots that `acquire_slot` gives."""
        contents: list[_SlotContent] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if not _MIN_SHARED_ARRAY_BYTES <= len(data) <= SLOT_BYTES:
                return True
            if not (contents and contents[-1].has_space(data)):
                if (slot := acquire_slot()) is None:
                    return True
                contents.append(_SlotContent(slot))
            contents[-1].append_array(data)
            return False

        data = pickle.dumps(value, 5, buffer_callback=is_in_band)
        if all(map(self._try_write_slot, contents)):
            return PackedObject(data, {content.slot: content.byte_ranges for content in contents})
        return PackedObject(pickle.dumps(value, 5), {content.slot: [] for content in contents})

    def unpack_object(
        self, packed: PackedObject, on_unused: Callable[[int], None] | None = None
    ) -> Any:
        """Deserialize `packed` as views of its slots, and report each slot that no view uses."""
        buffers = []
        for slot, byte_ranges in packed.byte_ranges.items():
            slot_bytes = np.frombuffer(self._map_slot(slot), np.uint8)
            if on_unused:
                weakref.finalize(slot_bytes, on_unused, slot)
            buffers += [slot_bytes[start:stop] for start, stop in byte_ranges]
        return pickle.loads(packed.data, buffers=buffers)

    def _map_slot(self, slot: int) -> mmap.mmap:
        if slot not in self._mappings:
            self._mappings[slot] = mmap.mmap(self.descriptor, SLOT_BYTES, offset=slot * SLOT_BYTES)
        return self._mappings[slot]

    def _try_write_slot(self, content: _SlotContent) -> bool:
        with suppress(OSError):
            written_bytes = os.pwritev(self.descriptor, content.buffers, content.slot * SLOT_BYTES)
            return written_bytes == content.byte_count
        return False


class SlotAllocator(SharedFile):
    """The parent's access to a new shared file, which grows on demand."""

    def __init__(self) -> None:
        super().__init__(_create_unnamed_file())
        self._slot_count = 0
        self._free_slots = deque[int]()  # the last is used first; any thread may add one

    def acquire_slot(self) -> int | None:
        """Return an unused slot, or None if the file cannot grow."""
        if self._free_slots:
            return self._free_slots.pop()
        try:
            os.ftruncate(self.descriptor, (self._slot_count + 1) * SLOT_BYTES)
        except OSError:
            return None
        self._slot_count += 1
        return self._slot_count - 1

    def release_slots(self, slots: Iterable[int]) -> None:
        """Make `slots` available again, and keep their memory."""
        self._free_slots.extend(slots)

    def release_result_slot(self, slot: int) -> None:
        """Make `slot` available, and free its memory if it is the surplus of a long recording."""
        if len(self._free_slots) < _MAX_RESIDENT_FREE_SLOTS:
            self._free_slots.append(slot)
            return
        with suppress(OSError, AttributeError):  # not every system can free a range of a file
            self._mappings[slot].madvise(mmap.MADV_REMOVE)
        self._free_slots.appendleft(slot)

    def close(self) -> None:
        """Close the file. Unpacked arrays stay valid, and keep its memory allocated."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = -1


def _create_unnamed_file() -> int:
    with suppress(OSError, AttributeError):  # some builds of Python lack this function
        return os.memfd_create("embedstore")  # the size of /dev/shm does not limit it
    with suppress(OSError), tempfile.TemporaryFile(dir=_SHARED_DIRECTORY) as file:
        return os.dup(file.fileno())
    return -1
