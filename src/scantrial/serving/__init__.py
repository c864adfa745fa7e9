"""The server that runs beside the scanner."""
