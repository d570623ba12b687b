"""As much of a Storage as reading needs, in memory, with a record of the reads."""

from fmesh._storage.interface import ReadLimits


class Bucket:
    location = "bucket://run"
    limits = ReadLimits(gap=1 << 20, request=8 << 20, parallel=8, buffer=8 << 20, budget=64 << 20)

    def __init__(self, objects=None):
        self.objects, self.reads = objects or {}, []

    def _get(self, name):
        if f"run/{name}" not in self.objects:
            raise FileNotFoundError(name)
        return self.objects[f"run/{name}"][0]

    def size(self, name):
        return len(self._get(name))

    def read(self, name, offset, buffers):
        data = self._get(name)
        self.reads.append((name, offset, sum(map(len, buffers))))
        for buffer in buffers:
            part = data[offset : offset + len(buffer)]
            buffer[: len(part)] = part
            offset += len(buffer)
        return len(data)
