"""What is known of a simulation: its books, its threads, each storage's tag, the user's line."""
