"""The commands under `deepwitness code`."""
