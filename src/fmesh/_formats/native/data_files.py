"""Opens a checkpoint's data files when they are first needed, many at once."""

from collections.abc import Iterable, Mapping

from fmesh._core.errors import CheckpointDamaged, CheckpointError
from fmesh._formats.file_names import MANIFEST, data_file
from fmesh._formats.native.data_file import DataFile
from fmesh._formats.native.manifest import FileRecordV1, Manifest
from fmesh._formats.safetensors_header import LENGTH, MAX_HEADER
from fmesh._storage.batch import read_spans
from fmesh._storage.interface import Storage, where
from fmesh._storage.spans import File, Range


class DataFiles:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self._storage, self._manifest = storage, manifest
        self._opened: dict[int, DataFile | CheckpointError] = {}

    def get(self, rank: int) -> DataFile:
        """A file that cannot be opened raises the very same error each time."""
        if rank not in self._opened:
            self.open([rank])
        found = self._opened[rank]
        if isinstance(found, CheckpointError):
            raise found.with_traceback(None)
        return found

    def open(self, ranks: Iterable[int]) -> None:
        """Reads the headers and checksums of those that are not open yet. Failures are kept for `get`."""
        ranges: dict[int, list[Range]] = {}
        old_starts: dict[int, list[Range]] = {}
        for rank in sorted(set(ranks) - self._opened.keys()):
            if (record := self._manifest.files.get(rank)) is None:
                manifest = where(self._storage, MANIFEST)
                self._opened[rank] = CheckpointDamaged(f"{manifest} is damaged: it lists no file for rank {rank}.")
                continue
            file = File(self._storage, data_file(self._manifest.head.generation, rank), record.size)
            if isinstance(record, FileRecordV1):
                old_starts[rank] = [Range(file, 0, LENGTH.size)]
            else:
                table = Range(file, file.size - record.table_length, record.table_length)
                ranges[rank] = [Range(file, 0, record.header_length), table]
        # Version 1 does not record the length of a header, and has its checksums in it.
        for rank, (start,) in self._read(old_starts).items():
            (length,), file = LENGTH.unpack(start), old_starts[rank][0].file
            if length > min(MAX_HEADER, file.size - LENGTH.size):
                self._opened[rank] = CheckpointDamaged(f"{file} is damaged: its header claims {length:,} bytes.")
            else:
                ranges[rank] = [Range(file, 0, LENGTH.size + length), Range(file, file.size, 0)]
        for rank, (header, checksums) in self._read(ranges).items():
            try:
                self._opened[rank] = DataFile(ranges[rank][0].file, self._manifest, rank, header, checksums)
            except CheckpointError as error:
                self._opened[rank] = error

    def _read(self, ranges: Mapping[int, list[Range]]) -> dict[int, list[bytes]]:
        """The bytes of each rank's ranges, for the ranks where nothing failed."""
        places = [(rank, n) for rank, each in ranges.items() for n, span in enumerate(each) if span.length]
        found = {rank: [b""] * len(each) for rank, each in ranges.items()}

        def arrived(index: int, data: memoryview) -> None:
            rank, number = places[index]
            found[rank][number] = bytes(data)

        def failed(index: int, error: CheckpointError) -> None:
            self._opened[places[index][0]] = error

        read_spans([ranges[rank][number] for rank, number in places], self._storage.limits, arrived, failed)
        return {rank: data for rank, data in found.items() if rank not in self._opened}
