"""Guesses at the next tokens, for the step to verify. A guess never changes the text."""
