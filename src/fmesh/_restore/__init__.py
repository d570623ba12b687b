"""The one driver that fills a tree, from any Supplier."""
