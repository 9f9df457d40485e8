"""Making a deploy folder, and checking and timing it from the host."""
