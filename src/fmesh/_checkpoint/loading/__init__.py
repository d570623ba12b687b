"""A load: plan, locate, read, build. `restore` adds agreement between the ranks."""
