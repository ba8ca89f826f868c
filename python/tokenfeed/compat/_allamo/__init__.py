"""The private parts of the ALLaMo drop-in."""
