"""`python -m scantrial`."""

from scantrial.cli import main

main()
