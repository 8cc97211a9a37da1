"""`python -m deepwitness`."""

from deepwitness.cli.main import main

main()
