"""What an operator sets: scanner, sequence and sampling, with their timing and Pulseq export."""
