"""The names that arrays have in data files."""


def child_name(prefix: str | None, key: object) -> str:
    """An array's usual name is its dotted path, with `_` for a key that is neither a str nor an int.

    The root has no name, so the prefix of its children is None.
    """
    text = key if type(key) is str else str(key) if type(key) is int and abs(key) < 1 << 53 else "_"
    return text if prefix is None else f"{prefix}.{text}"


class Names:
    """Hands out names that are distinct and that safetensors accepts. Those that start with `@` are fmesh's own."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, usual: str | None) -> str:
        name = usual or "_"
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        if name[0] == "@" or name == "__metadata__":
            name = f"_{name}"
        while name in self._taken:
            name = f"{name}#{len(self._taken)}"
        self._taken.add(name)
        return name
