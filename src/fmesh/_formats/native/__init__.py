"""fmesh's own format, versions 1 and 2. docs/format.md specifies it."""
