"""fmesh's own format, versions 1 to 3. docs/format.md specifies it."""
