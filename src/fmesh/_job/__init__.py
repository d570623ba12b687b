"""The running job: joining it, agreement between its ranks, and work in the background."""
