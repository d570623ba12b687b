"""Matches what a rank wants with an outline. The result is a Plan, which is a value."""
