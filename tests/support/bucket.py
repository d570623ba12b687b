"""A Storage with no more than an object store has: flat keys, whole uploads, and no folders, renames or locks."""

import contextlib
import io
import time
import types

from fmesh._storage.interface import ReadLimits


class Bucket:
    limits = ReadLimits(gap=1 << 20, request=8 << 20, parallel=8, buffer=8 << 20, budget=64 << 20)

    def __init__(self, prefix="run/", objects=None, reads=None):
        self.prefix, self.location = prefix, f"bucket://{prefix}".rstrip("/")
        self.objects = {} if objects is None else objects
        self.reads = [] if reads is None else reads

    def at(self, prefix):
        return Bucket(prefix, self.objects, self.reads)

    def split(self):
        parent, _, name = self.prefix.rstrip("/").rpartition("/")
        return self.at(f"{parent}/".lstrip("/")), name

    def below(self, folder):
        return self.at(f"{self.prefix}{folder}/")

    def _get(self, name):
        if self.prefix + name not in self.objects:
            raise FileNotFoundError(name)
        return self.objects[self.prefix + name]

    def list(self, folder=""):
        start = f"{self.prefix}{folder}".rstrip("/")
        names = {key[len(start) + 1 :].split("/")[0] for key in self.objects if key.startswith(f"{start}/")}
        if not names:
            raise (NotADirectoryError if start in self.objects else FileNotFoundError)(folder)
        return sorted(names)

    def exists(self, name):
        return self.prefix + name in self.objects

    def appears(self, name, seconds):
        return self.exists(name)

    def size(self, name):
        return len(self._get(name)[0])

    def modified(self, name):
        return self._get(name)[1]

    def stamp(self, name):
        return repr(self._get(name)[1])

    def move(self, name, new_name):
        self.objects[self.prefix + new_name] = self.objects.pop(self.prefix + name)

    def read(self, name, offset, buffers):
        data = self._get(name)[0]
        self.reads.append((name, offset, sum(map(len, buffers))))
        for buffer in buffers:
            part = data[offset : offset + len(buffer)]
            buffer[: len(part)] = part
            offset += len(buffer)
        return len(data)

    def create(self, name):
        return self.publish(name, draft="", replace=False)

    @contextlib.contextmanager
    def publish(self, name, *, draft, replace):
        yield (upload := io.BytesIO())
        if self.exists(name) and not replace:
            raise FileExistsError(name)
        self.objects[self.prefix + name] = upload.getvalue(), time.time()

    def delete(self, name, *, durably=False):
        self.objects.pop(self.prefix + name, None)

    def hold(self):
        return types.SimpleNamespace(take=lambda: None, release=lambda: None)
