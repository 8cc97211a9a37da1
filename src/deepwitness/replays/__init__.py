"""Using stored suites again: replaying, checking, resuming and copying them."""
