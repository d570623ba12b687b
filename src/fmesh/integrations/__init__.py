"""fmesh inside other frameworks. Each module uses only the public API, and `import fmesh` imports none of them."""
