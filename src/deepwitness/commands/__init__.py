"""One file for each command. Import the functions from `deepwitness` itself."""
