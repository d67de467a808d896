"""What to do about a failure, decided without I/O, and carrying it out."""
