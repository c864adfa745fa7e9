"""The server that runs beside the scanner.

A scan arrives through `listener` and `session`, or through `watched_folder`. `assembly` puts its
readouts together, and `assessment` turns it into a `Result`. That goes to `store`, to the scanner
through `replies`, and to `operator_page`. `sending` plays the scanner's part, for trying it out.
"""
