"""The code that runs inside the measured program.

It imports only the standard library, and its own modules by relative name, so that the program's
Python need not have deepwitness.
"""
