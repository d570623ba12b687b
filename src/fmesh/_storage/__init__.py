"""Named bytes. Nothing else in fmesh calls the file system. No torch."""
