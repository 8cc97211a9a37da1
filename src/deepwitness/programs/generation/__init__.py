"""The search for a function's arguments, by concolic execution and fuzzing.

`search` runs in deepwitness's own process. The function runs in a child process (`child`), so that
it can hang or crash.
"""
