"""What a batch holds, and the threads that make batches ahead. No torch here."""
