"""Extensions: `interface` is public, the rest is private."""
