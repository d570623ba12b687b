"""Everything that touches the running job: groups, agreement between ranks, `bind` and `unbind`."""
